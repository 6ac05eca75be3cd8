// The fused update alone, on state that the caller keeps.
#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

struct LocalTensor {
  LocalTensor(std::size_t count, DType dtype, const AdamWOptions& given)
      : options(given), net({count}, dtype, dtype), master(DType::fp32, count) {
    net.randomize_weights();
    for (int kind = 1; kind <= (options.amsgrad ? 3 : 2); ++kind)
      moments.emplace_back(DType::uint8,
                           moment_bytes(count, static_cast<StateKind>(kind), options));
  }

  AdamWTensor view(int step) {
    AdamWTensor tensor = {
        net.weights[0].buffer(), net.gradients[0].buffer(), master.buffer(), {}, step};
    for (std::size_t i = 0; i < moments.size(); ++i) tensor.moments[i] = moments[i].buffer();
    return tensor;
  }
  void train(int steps) {
    for (int step = 1; step <= steps; ++step) {
      net.randomize_gradients(step);
      adamw_update(std::array{view(step)}, options);
    }
  }

  AdamWOptions options;
  Net net;
  Elements master;
  std::vector<Elements> moments;
};

TEST(LocalAdamW, WithFp32StateHasTheBitsOfTheShardedOne) {
  World{1}.run([](const Communicator& comm) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
      const AdamWOptions options = {
          .lr = 0.1, .amsgrad = dtype == DType::fp16, .state = StateFormat::fp32};
      LocalTensor local(2500, dtype, options);
      Net net = local.net;
      ShardedAdamW sharded(comm, net.parameters(), options);
      train(comm, net, sharded, 1, 5);
      local.train(4);
      EXPECT_EQ(local.net.weights[0], net.weights[0]) << to_string(dtype);
    }
  });
}

TEST(LocalAdamW, HasTheHostsBitsInEveryFormat) {
  if (!on_device()) GTEST_SKIP() << "this is the host";
  World{1}.run([](const Communicator& /*comm*/) {
    for (const StateFormat state : all_state_formats()) {
      const auto run = [&] {
        LocalTensor local(2500, DType::bf16, {.state = state});
        local.train(3);
        return std::array{local.master.bytes(), local.moments[0].bytes(), local.moments[1].bytes()};
      };
      EXPECT_EQ(run(), on_host(run)) << to_string(state);
    }
  });
}

// With fp16 state, one block in tens of thousands would otherwise lose its amax.
TEST(LocalAdamW, AMomentComesBackFromFp32Exactly) {
  if (on_device()) GTEST_SKIP() << "moments are decoded on the host";
  constexpr std::size_t kCount = 3'000'001;
  for (const StateFormat state : all_state_formats()) {
    LocalTensor local(kCount, DType::fp32, {.state = state, .block_size = 32});
    local.train(2);
    LocalTensor resumed = local;
    Elements values(DType::fp32, kCount);
    for (Elements& moment : resumed.moments) moment = Elements(DType::uint8, moment.size());
    for (const StateKind kind : {StateKind::second_moment, StateKind::first_moment}) {
      decode_moment(local.view(1).moments, kind, local.options, values.buffer());
      encode_moment(values.buffer(), kind, local.options, resumed.view(1).moments);
    }
    local.train(1);
    resumed.train(1);
    EXPECT_TRUE(resumed.net.weights[0] == local.net.weights[0]) << to_string(state);
    EXPECT_TRUE(resumed.moments == local.moments) << to_string(state);
  }
}

TEST(LocalAdamW, RefusesStateThatDoesNotFitAndWritesNothing) {
  World{1}.run([](const Communicator& /*comm*/) {
    LocalTensor local(100, DType::bf16, {});
    const Bytes before = local.net.weights[0].bytes();
    const auto refusal = [&](const std::function<void(AdamWTensor&)>& spoil) {
      std::array tensors = {local.view(1), local.view(1)};
      spoil(tensors[1]);
      return error_of(ErrorCode::invalid_argument,
                      [&] { adamw_update(tensors, {.lr = 1, .weight_decay = 0.5}); });
    };
    EXPECT_THAT(refusal([](AdamWTensor& t) { t.master = {}; }),
                HasSubstr("tensor 1: the master must be 100 of fp32"));
    EXPECT_THAT(refusal([](AdamWTensor& t) { --t.moments[1].count; }),
                HasSubstr("a moment must be 116 of uint8"));
    EXPECT_THAT(refusal([](AdamWTensor& t) { --t.gradient.count; }),
                HasSubstr("the gradient must be 100"));
    EXPECT_THAT(refusal([](AdamWTensor& t) { t.step = 0; }), HasSubstr("the step"));
    EXPECT_EQ(local.net.weights[0].bytes(), before);
  });
}

TEST(LocalAdamW, RefusesToEncodeValuesWithAMultiplier) {
  World{1}.run([](const Communicator& /*comm*/) {
    LocalTensor local(100, DType::bf16, {});
    std::vector<float> floats(100);
    const Buffer values{floats.data(), floats.size(), DType::fp32};
    const auto encode = [&] {
      encode_moment(values.times(2.0F), StateKind::first_moment, local.options,
                    local.view(1).moments);
    };
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, encode), HasSubstr("no multiplier"));
  });
}

}  // namespace
}  // namespace mpx::test
