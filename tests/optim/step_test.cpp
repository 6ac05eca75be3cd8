// A step's parts, skipping, wider scalers, memory and mistakes.
#include <cmath>

#include "oracle/thread_network.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;
using Indices = std::vector<std::size_t>;

std::string refusal(const std::function<void()>& call) {
  return error_of(ErrorCode::invalid_argument, call);
}
std::string mismatch(const std::function<void()>& call) {
  return error_of(ErrorCode::mismatch, call);
}

TEST(Step, ThatIsSkippedChangesNothingButTheScaler) {
  World{3}.run([](const Communicator& comm) {
    Net net({1000, 10}, DType::fp16, DType::fp16);
    ShardedAdamW adam(comm, net.parameters());
    LossScaler scaler(comm, {.init_scale = 2});
    train(comm, net, adam, 0, 2, &scaler);
    const auto before = fingerprint(adam);
    if (comm.rank() == 2) net.gradients[0].set(0, 0x7C00);
    for (const bool at_floor : {false, true}) {
      const StepResult result = adam.step(scaler);
      EXPECT_FALSE(result.applied());
      EXPECT_EQ(result.at_floor(), at_floor);
      EXPECT_EQ(scaler.scale(), 1);
    }
    EXPECT_FALSE(adam.step().applied());
    net.gradients[0].set(0, 0);
    scaler.record(comm.rank() == 1);
    EXPECT_FALSE(adam.step(scaler).applied()) << "the trainer's own flag counts";
    EXPECT_EQ(fingerprint(adam), before);
    EXPECT_TRUE(adam.step(scaler).applied());
  });
}

TEST(Step, InPartsGivesTheBitsOfAWholeOneAndFreesEachBucket) {
  World{3}.run([](const Communicator& comm) {
    Net whole({500, 900, 3, 40});
    Net parted = whole;
    ShardedAdamW expected(comm, whole.parameters());
    ShardedAdamW adam(comm, parted.parameters());
    LossScaler scaler(comm);
    whole.randomize_gradients(comm.rank());
    const float norm = expected.step(scaler).grad_norm();

    parted.randomize_gradients(99);
    adam.reduce(Indices{1}, scaler);
    adam.discard();
    adam.finish(scaler);
    adam.discard();
    scaler.update();
    parted.randomize_gradients(comm.rank());
    adam.reduce(Indices{3, 1}, scaler);
    parted.set_gradient(1, Values(900, NAN));
    adam.reduce(Indices{2}, scaler);
    const GradientCheck check = adam.finish(scaler);
    EXPECT_FALSE(check.found_inf());
    EXPECT_FLOAT_EQ(check.grad_norm(), norm);
    EXPECT_TRUE(adam.apply(scaler));
    EXPECT_TRUE(scaler.update());
    EXPECT_EQ(fingerprint(adam), fingerprint(expected));
    EXPECT_EQ(scaler.stats().steps, 3);
    EXPECT_GT(adam.times().update.count(), 0);
  });
}

TEST(Step, SkipsAndClipsTogetherInAllGroupsUnderOneScaler) {
  World{4}.run_in_groups(2, [](const Communicator& all, const Communicator& group) {
    const bool second = all.rank() >= 2;
    Net net({1, 1});
    std::vector<Parameter> parameters = net.parameters();
    parameters[1].in_norm = !second;
    ShardedAdamW adam(group, parameters,
                      {.beta1 = 0, .max_grad_norm = 6.5, .state = StateFormat::fp32});
    LossScaler scaler(all, {.init_scale = 2});
    net.set_gradient(0, {all.rank() == 3 ? INFINITY : 1});
    EXPECT_FALSE(adam.step(scaler).applied());
    EXPECT_EQ(scaler.scale(), 1);

    net.set_gradient(0, {second ? 4.0F : 3.0F});
    net.set_gradient(1, {12});
    EXPECT_EQ(adam.step(scaler).grad_norm(), 13);
    EXPECT_FLOAT_EQ(state_of(adam, 0, StateKind::first_moment)[0], second ? 2 : 1.5F);
    EXPECT_FLOAT_EQ(state_of(adam, 1, StateKind::first_moment)[0], 6);

    if (all.rank() == 3) adam.set_gradient(0, net.gradients[0].part(0, 0));
    EXPECT_THAT(refusal([&] { adam.step(scaler); }), HasSubstr("the gradient has 0 elements"))
        << "the other group hears of it too";
    LossScaler narrow(group);
    ShardedAdamW wide(all, net.parameters());
    EXPECT_THAT(refusal([&] { wide.step(narrow); }), HasSubstr("has 2 of an optimizer's 4 ranks"));
  });
}

TEST(Step, RefusesAScalerOnOtherRanksOfTheSameNumber) {
  std::array<oracle::ThreadNetwork, 2> columns = {oracle::ThreadNetwork(2),
                                                  oracle::ThreadNetwork(2)};
  World{4}.run_in_groups(2, [&](const Communicator& all, const Communicator& row) {
    Net net({1});
    ShardedAdamW adam(row, net.parameters());
    LossScaler scaler(Communicator(columns[all.rank() % 2].transport(all.rank() / 2)));
    EXPECT_THAT(refusal([&] { adam.step(scaler); }), HasSubstr("has 1 of an optimizer's 2 ranks"));
  });
}

TEST(Step, OfTwoOptimizersSharesOneFlagAndOneUpdateOfTheScaler) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 4, .growth_interval = 1});
    Net net({1, 1});
    ShardedAdamW first(comm, {net.parameters()[0]});
    ShardedAdamW second(comm, {net.parameters()[1]});
    for (const float gradient : {4.0F, INFINITY}) {
      net.set_gradient(0, {scaler.scale()});
      net.set_gradient(1, {gradient});
      EXPECT_EQ(first.finish(scaler).grad_norm(), 1);
      second.finish(scaler);
      EXPECT_EQ(first.apply(scaler), gradient == 4);
      EXPECT_EQ(second.apply(scaler), gradient == 4);
      EXPECT_THAT(refusal([&] { first.step(scaler); }),
                  HasSubstr("call its update() after each finish()"));
      scaler.update();
      EXPECT_EQ(scaler.scale(), gradient == 4 ? 8 : 4);
    }
    first.finish(scaler);
    scaler.record(comm.rank() == 1);
    EXPECT_FALSE(first.apply(scaler));
    EXPECT_EQ(first.step_count(0), 1);
  });
}

TEST(Step, RefusesAGradientThatTheScalerHasUnscaled) {
  World{2}.run([](const Communicator& comm) {
    Net net({10, 10});
    ShardedAdamW adam(comm, {net.parameters()[0]});
    LossScaler scaler(comm);
    scaler.unscale(std::array{net.gradients[1].buffer()});
    EXPECT_TRUE(adam.step(scaler).applied()) << "that gradient is another optimizer's";
    scaler.unscale(std::array{net.gradients[0].part(9, 1)});
    EXPECT_THAT(refusal([&] { adam.step(scaler); }),
                HasSubstr("parameter 'p0': the scaler has unscaled this gradient"));
  });
}

TEST(Step, AgainstAnotherCallOnOneRankIsAnErrorOnAllAtOnce) {
  const TemporaryFolder folder;
  World{2, kShm, {}, /*timeout=*/20}.run_in_groups(
      2, [&](const Communicator& other, const Communicator& comm) {
        Net net({10});
        ShardedAdamW adam(comm, net.parameters());
        for (const Communicator& scalers : {comm, other}) {
          LossScaler scaler(scalers);
          const std::vector<std::function<void()>> calls = {
              [&] { adam.step(scaler); },
              [&] { adam.reduce(Indices{0}, scaler); },
              [&] { adam.reload_weights(); },
              [&] { comm.barrier(); },
              [&] { save_checkpoint(folder.path(), adam, scaler); },
              [&] { load_checkpoint(folder.path(), adam, scaler); }};
          for (std::size_t a = 0; a < calls.size(); ++a) {
            for (std::size_t b = 0; b < a; ++b) {
              EXPECT_THAT(mismatch(calls[comm.rank() == 0 ? a : b]),
                          testing::ContainsRegex("(call|collective) differs"));
              EXPECT_TRUE(adam.step(scaler).applied());
            }
          }
        }
      });
}

TEST(Step, SendsManyTensorsTogether) {
  World{2}.run([](const Communicator& comm) {
    const auto calls_in_a_step = [&](std::size_t tensors) {
      Net net(std::vector<std::size_t>(tensors, 10));
      ShardedAdamW adam(comm, net.parameters());
      const std::uint64_t before = comm.counters().calls;
      adam.step();
      return comm.counters().calls - before;
    };
    EXPECT_EQ(calls_in_a_step(1000), calls_in_a_step(1));
  });
}

TEST(Memory, IsReportedToTheByte) {
  World{2}.run([](const Communicator& comm) {
    const auto memory = [&](DType weights, const AdamWOptions& options,
                            std::optional<StateFormat> own = {}) {
      Net net({8192}, weights);
      std::vector<Parameter> parameters = net.parameters();
      parameters[0].state = own;
      return ShardedAdamW(comm, parameters, options).memory();
    };
    const auto moments = [&](const AdamWOptions& options) {
      return memory(DType::fp32, options).moments;
    };
    EXPECT_EQ(moments({.state = StateFormat::fp32}), 4096 * 8);
    EXPECT_EQ(moments({.state = StateFormat::bf16}), 4096 * 4);
    EXPECT_EQ(moments({.state = StateFormat::fp16}), 4096 * 4 + 32 * 8);
    EXPECT_EQ(moments({}), 4096 * 2 + 32 * 8);
    EXPECT_EQ(moments({.state = StateFormat::hif8, .block_size = 1024}), 4096 * 2 + 4 * 8);
    EXPECT_EQ(moments({.state = StateFormat::mxfp8}), 4096 * 2 + 128 * 2);
    EXPECT_EQ(moments({.amsgrad = true}), 4096 * 5 + 32 * 4);
    EXPECT_EQ(memory(DType::fp32, {}, StateFormat::fp32).moments, 4096 * 8);
    EXPECT_EQ(memory(DType::fp32, {}).master, 0);
    EXPECT_EQ(memory(DType::bf16, {}).master, 4096 * 4);
    EXPECT_EQ(memory(DType::bf16, {}).gradients, 4096 * 4);
  });
}

TEST(Mistakes, InOneRanksOptionsAreAnErrorOnAll) {
  const std::vector<std::pair<AdamWOptions, std::string>> cases = {
      {{.lr = NAN}, "lr is nan"},
      {{.lr = -1}, "lr is -1"},
      {{.beta1 = 1}, "beta1 is 1"},
      {{.beta2 = -0.1}, "beta2 is -0.1"},
      {{.eps = 0}, "eps is 0"},
      {{.weight_decay = INFINITY}, "weight_decay is inf"},
      {{.groups = {{"g", {.lr = -2}}}}, "group 'g': lr is -2"},
      {{.max_grad_norm = 0}, "max_grad_norm is 0"},
      {{.norm_type = -1}, "norm_type is -1"},
      {{.accum = DType::int32}, "accum"},
      {{.state = static_cast<StateFormat>(9)}, "not a valid state format"},
      {{.block_size = 100}, "block_size is 100"}};
  World{2}.run([&](const Communicator& comm) {
    Net net({4});
    ShardedAdamW adam(comm, net.parameters());
    for (const auto& bad : cases) {
      EXPECT_THAT(refusal([&] {
                    ShardedAdamW(comm, net.parameters(),
                                 comm.rank() == 1 ? bad.first : AdamWOptions());
                  }),
                  HasSubstr(bad.second));
      EXPECT_THAT(refusal([&] { adam.set_options(bad.first); }), HasSubstr(bad.second));
    }
    EXPECT_THAT(refusal([&] { adam.set_lr(NAN); }), HasSubstr("lr is nan"));
    EXPECT_THAT(refusal([&] { adam.set_options({.amsgrad = true}); }),
                HasSubstr("amsgrad cannot change"));
    EXPECT_THAT(refusal([&] { adam.set_options({.state = StateFormat::fp32}); }),
                HasSubstr("cannot change"));
    EXPECT_THAT(refusal([&] { parse_state_format("int4"); }),
                HasSubstr("fp32, bf16, fp16, fp8, hif8, mxfp8"));
    EXPECT_EQ(adam.options().lr, 1e-3);
  });
}

TEST(Mistakes, InOneRanksParametersAreAnErrorOnAllAndWriteNothing) {
  using List = std::vector<Parameter>;
  struct Case {
    std::function<void(List&)> spoil;
    ErrorCode code;
    std::string message;
  };
  using enum ErrorCode;
  const std::vector<Case> cases = {
      {[](List& p) { p[1].name = "p0"; }, invalid_argument,
       "rank 1: two parameters are named 'p0'"},
      {[](List& p) { p[1].name = ""; }, invalid_argument, "has no name"},
      {[](List& p) { p[1].name = "caf\xE9"; }, invalid_argument, "not UTF-8"},
      {[](List& p) { p[1].value = p[0].value; }, invalid_argument, "'p0' and 'p1' share memory"},
      {[](List& p) { p[1].value.data = nullptr; }, invalid_argument,
       "parameter 'p1': the value is null"},
      {[](List& p) { p[1].value.dtype = DType::e4m3fn; }, invalid_argument, "not e4m3fn"},
      {[](List& p) { p[1].gradient.dtype = DType::int32; }, invalid_argument, "needs a float type"},
      {[](List& p) { p[1].gradient.count = 3; }, invalid_argument,
       "the gradient has 3 elements, but the value has 4"},
      {[](List& p) { p[1].group = "nowhere"; }, invalid_argument, "no group 'nowhere'"},
      {[](List& p) { p.pop_back(); }, mismatch,
       "the number of parameters differs: ranks 0, 2 have 2, rank 1 has 1"},
      {[](List& p) { std::swap(p[0], p[1]); }, mismatch,
       "the name of parameter 0 differs: ranks 0, 2 have p0, rank 1 has p1"},
      {[](List& p) { p[1].value.count = p[1].gradient.count = 3; }, mismatch,
       "the count of parameter 'p1' differs"},
      {[](List& p) { p[1].value.dtype = DType::bf16; }, mismatch,
       "the dtype of parameter 'p1' differs"},
      {[](List& p) { p[1].state = StateFormat::fp32; }, mismatch,
       "the state format of parameter 'p1' differs"}};
  World{3}.run([&](const Communicator& comm) {
    Net net({4, 4});
    net.set_weights(0, Values(4, static_cast<float>(comm.rank())));
    for (const Case& bad : cases) {
      List parameters = net.parameters();
      if (comm.rank() == 1) bad.spoil(parameters);
      EXPECT_THAT(error_of(bad.code, [&] { ShardedAdamW(comm, parameters); }),
                  HasSubstr(bad.message));
    }
    EXPECT_THAT(net.weights_of(0), testing::Each(comm.rank()));
  });
}

TEST(Mistakes, InAStepAreAnErrorOnAllAndTheNextStepWorks) {
  World{2}.run([](const Communicator& comm) {
    const std::size_t rank = comm.rank();
    Net net({300, 300});
    net.randomize_gradients(rank);
    ShardedAdamW adam(comm, net.parameters());
    LossScaler scaler(comm);
    const auto before = fingerprint(adam);

    adam.set_lr(rank == 0 ? 0.1 : 0.2);
    EXPECT_EQ(mismatch([&] { adam.step(scaler); }),
              "ShardedAdamW::step: lr differs: rank 0 has 0.1, rank 1 has 0.2");
    adam.set_lr(0.1);
    adam.set_gradient(1, {net.gradients[1].buffer().data, 300,
                          rank == 0 ? DType::fp32 : DType::bf16, target().memory});
    EXPECT_THAT(
        mismatch([&] { adam.step(); }),
        HasSubstr(
            "the gradient's dtype of parameter 'p1' differs: rank 0 has fp32, rank 1 has bf16"));
    adam.set_gradient(1, net.gradients[1].buffer());
    EXPECT_THAT(mismatch([&] { adam.reduce(Indices{rank}); }),
                HasSubstr("rank 0 has p0, rank 1 has p1"));
    EXPECT_THAT(refusal([&] { adam.reduce(Indices{2 * rank}); }),
                HasSubstr("rank 1: there is no parameter 2"));
    EXPECT_THAT(refusal([&] { adam.reduce(Indices{0, 0}); }), HasSubstr("reduced twice"));
    EXPECT_THAT(refusal([&] { adam.apply(); }), HasSubstr("call finish() first"));
    adam.reduce(Indices{0});
    EXPECT_THAT(refusal([&] { adam.step(scaler); }), HasSubstr("the same scaler"));
    adam.finish();
    EXPECT_THAT(refusal([&] { adam.step(); }), HasSubstr("finished already"));
    adam.finish();
    adam.set_lr(rank == 0 ? 0.1 : 0.2);
    EXPECT_THAT(mismatch([&] { adam.apply(); }), HasSubstr("lr differs"));
    adam.set_lr(0.1);
    EXPECT_THAT(refusal([&] { adam.apply(); }), HasSubstr("call finish() first"))
        << "an error discards the step";
    EXPECT_THAT(refusal([&] { state_of(adam, 0, StateKind::max_second_moment); }),
                HasSubstr("no amsgrad"));
    EXPECT_THAT(refusal([&] { (void)adam.index_of("p2"); }), HasSubstr("no parameter 'p2'"));

    EXPECT_EQ(fingerprint(adam), before);
    EXPECT_EQ(scaler.stats().steps, 0);
    EXPECT_TRUE(adam.step(scaler).applied());
  });
}

}  // namespace
}  // namespace mpx::test
