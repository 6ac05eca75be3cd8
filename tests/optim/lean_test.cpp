// adaptive8 state, the remainder and the bf16 shard.
#include <cmath>
#include <cstdio>
#include <numeric>

#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

AdamWOptions lean_options() {
  return {.state = StateFormat::adaptive8,
          .master = MasterFormat::remainder,
          .grad_shard = DType::bf16};
}

struct Movement {
  double mean = 0;
  float stalled = 0;
};

// Of the weights that `watched` picks. size(step, element) multiplies a gradient of mean 0.3.
Movement movement(StateFormat state, int steps, const std::function<float(int, std::size_t)>& size,
                  const std::function<bool(std::size_t)>& watched, double beta2 = 0.999) {
  constexpr std::size_t kCount = 2048;
  Movement moved;
  World{1}.run([&](const Communicator& comm) {
    Net net({kCount});
    ShardedAdamW adam(comm, net.parameters(), {.beta2 = beta2, .weight_decay = 0, .state = state});
    for (int step = 0; step < steps; ++step) {
      Values gradient = gaussian(kCount, step);
      for (std::size_t i = 0; i < kCount; ++i) gradient[i] = (gradient[i] + 0.3F) * size(step, i);
      net.set_gradient(0, gradient);
      moved.stalled = adam.step().stalled_fraction();
    }
    const Values weights = net.weights_of(0);
    for (std::size_t i = 0; i < kCount; ++i) moved.mean += watched(i) ? weights[i] : 0;
  });
  return moved;
}

TEST(Movement, BesideAFarLargerGradientIsThatOfFp32AndFp8ReportsItsStall) {
  const auto small = [](std::size_t i) { return i % 128 != 0; };
  for (const float ratio : {1e6F, 1e9F, 1e15F}) {
    const auto size = [&](int /*step*/, std::size_t i) { return small(i) ? 1e-3F : 1e-3F * ratio; };
    const double exact = movement(StateFormat::fp32, 1000, size, small).mean;
    const Movement adaptive = movement(StateFormat::adaptive8, 1000, size, small);
    const Movement fp8 = movement(StateFormat::fp8, 1000, size, small);
    std::printf("{\"beside\": %g, \"adaptive8\": %.3f, \"fp8\": %.3f}\n", ratio,
                adaptive.mean / exact, fp8.mean / exact);
    EXPECT_NEAR(adaptive.mean / exact, 1, ratio < 1e10 ? 0.1 : 0.2);
    EXPECT_EQ(adaptive.stalled, 0);
    EXPECT_LT(fp8.mean / exact, 0.2);
    EXPECT_GT(fp8.stalled, 0.9);
  }
}

TEST(Movement, OfRarelySeenRowsAndBesideDeadOnesIsThatOfFp32) {
  // Rows of 16. One in a block is seen in every step, one never again, and the rest seldom.
  const auto rare = [](std::size_t i) { return i / 16 % 8 > 1; };
  const auto size = [&](int step, std::size_t i) {
    const auto row = static_cast<int>(i / 16);
    return step == 0 || row % 8 == 0 || (rare(i) && step % 150 == row) ? 1e-3F : 0;
  };
  for (const double beta2 : {0.999, 0.95}) {
    const double exact = movement(StateFormat::fp32, 3000, size, rare, beta2).mean;
    const double adaptive = movement(StateFormat::adaptive8, 3000, size, rare, beta2).mean;
    std::printf("{\"beta2\": %g, \"adaptive8\": %.3f}\n", beta2, adaptive / exact);
    EXPECT_NEAR(adaptive / exact, 1, 0.1);
  }
}

TEST(Lean, AStepReportsTheShareThatIsAtTheFloorOverAllRanks) {
  World{2}.run([](const Communicator& comm) {
    Net net({1024});
    Values gradient(1024, 1);
    for (std::size_t i = 512; i < 1024; i += 2) gradient[i] = i < 768 ? 1e-7F : 0;
    net.set_gradient(0, gradient);
    ShardedAdamW adam(comm, net.parameters());
    for (int step = 1; step < 10; ++step)
      EXPECT_EQ(adam.step().stalled_fraction(), step < 8 ? 0 : 0.125);
  });
}

TEST(Lean, ARemainderHoldsTheWholeMasterButForATie) {
  World{2}.run([](const Communicator& comm) {
    const auto run = [&](MasterFormat master, DType dtype) {
      Net net({700, 45}, dtype);
      net.randomize_weights();
      ShardedAdamW adam(comm, net.parameters(), {.state = StateFormat::fp32, .master = master});
      train(comm, net, adam, 0, 5);
      return fingerprint(adam);
    };
    for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32})
      EXPECT_EQ(run(MasterFormat::remainder, dtype), run(MasterFormat::fp32, dtype));

    Net net({4}, DType::bf16);
    ShardedAdamW adam(comm, net.parameters(), {.lr = 0, .master = MasterFormat::remainder});
    const Values masters = {0x1.01p0F, -0x1.03p0F, 0x1.ff8p0F, 1e-41F};
    adam.set_state(0, StateKind::master, {masters.data(), 4});
    adam.step();
    EXPECT_THAT(net.weights_of(0), testing::ElementsAre(1, -0x1.04p0F, 2, 0));
    EXPECT_THAT(state_of(adam, 0, StateKind::master),
                testing::ElementsAre(0x1.00fffep0F, -0x1.030002p0F, 0x1.ff8p0F, 1e-41F));

    // Edited weights keep their remainders, and those do not move them.
    const Values edited = {0x1.02p0F, 0x1.02p0F, 0, 5};
    net.set_weights(0, edited);
    adam.step();
    EXPECT_EQ(net.weights_of(0), edited);
    adam.reload_weights();
    EXPECT_EQ(state_of(adam, 0, StateKind::master), edited);
  });
}

TEST(Lean, ABf16ShardIsOneMoreRoundingOfTheMean) {
  for (const Mode& mode : all_modes()) {
    World{3, mode, tiny_chunks()}.run([](const Communicator& comm) {
      Net net({3000, 77}, DType::bf16, DType::bf16);
      Net reduced({3000, 77}, DType::bf16, DType::bf16);
      net.randomize_gradients(comm.rank());
      for (const std::size_t i : {0, 1})
        comm.allreduce(net.gradients[i].buffer(), reduced.gradients[i].buffer(), {.op = Op::mean});
      ShardedAdamW adam(comm, net.parameters(), {.grad_shard = DType::bf16});
      ShardedAdamW expected(comm, reduced.parameters());
      for (const std::size_t i : {0, 1})
        expected.set_gradient(i,
                              reduced.gradients[i].buffer().times(comm.rank() == 0 ? 3.0F : 0.0F));
      EXPECT_FLOAT_EQ(adam.step().grad_norm(), expected.step().grad_norm());
      EXPECT_EQ(net.weights, reduced.weights);
    });
  }
}

TEST(Lean, HoldsSixBytesAnElementAndRefusesOtherTypes) {
  World{1}.run([](const Communicator& comm) {
    Net net({12'800}, DType::bf16);
    ShardedAdamW adam(comm, net.parameters(), lean_options());
    const AdamWMemory memory = adam.memory();
    EXPECT_EQ(memory.total() - memory.bookkeeping, 12'800 * 6 + 100 * 8);
    EXPECT_THAT(error_of(ErrorCode::invalid_argument,
                         [&] { ShardedAdamW(comm, {}, {.grad_shard = DType::fp16}); }),
                testing::HasSubstr("grad_shard is fp32 or bf16, not fp16"));
    error_of(ErrorCode::invalid_argument,
             [&] { adam.set_options({.state = StateFormat::adaptive8}); });
  });
}

TEST(Lean, CheckpointsLoadAcrossTheSettings) {
  const TemporaryFolder folder;
  std::vector<std::uint64_t> saved;
  World{2}.run([&](const Communicator& comm) {
    Net net({3000, 77}, DType::bf16);
    net.randomize_weights();
    ShardedAdamW adam(comm, net.parameters(), lean_options());
    train(comm, net, adam, 0, 3);
    save_checkpoint(folder.path(), adam);
    const std::vector own = fingerprint(adam);
    if (comm.rank() == 0) saved = own;
  });
  for (const AdamWOptions& options : {AdamWOptions{.state = StateFormat::fp32}, lean_options()}) {
    World{3}.run([&](const Communicator& comm) {
      Net net({3000, 77}, DType::bf16);
      ShardedAdamW adam(comm, net.parameters(), options);
      load_checkpoint(folder.path(), adam);
      EXPECT_EQ(fingerprint(adam), saved);
      EXPECT_EQ(adam.options().master, options.master);
      save_checkpoint(folder.path(), adam);
    });
  }
}

TEST(Lean, SettingTheSecondMomentKeepsTheFirst) {
  World{2}.run([](const Communicator& comm) {
    Net net({300});
    ShardedAdamW adam(comm, net.parameters(), lean_options());
    net.set_gradient(0, Values(300, 2));
    adam.step();
    const Values large(300, 1e6F);
    adam.set_state(0, StateKind::second_moment, {large.data(), large.size()});
    EXPECT_THAT(state_of(adam, 0, StateKind::first_moment),
                testing::Each(testing::FloatNear(0.2F, 0.002F)));
  });
}

}  // namespace
}  // namespace mpx::test
