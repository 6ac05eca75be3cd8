// The step that the host does not wait for.
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/twins.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::HasSubstr;

void expect_queued_alike(const Communicator& comm, const Communicator& scaling,
                         const AdamWOptions& options,
                         const std::vector<std::size_t>& counts = {3000, 0, 130, 1500}) {
  Twins twins(comm, scaling, options, counts);
  Trainee& own = twins.queued;
  for (int step = 0; step < Twins::kSteps; ++step) {
    twins.step(step, [&] {
      if (step % 3 == 0) own.adam.reduce(std::array<std::size_t, 2>{3, 1}, own.scaler);
      return own.adam.queue_step(own.scaler, {.lr_factor = address_of(twins.lr_factor)}).get();
    });
  }
  twins.expect_alike();
}

TEST(QueuedStep, HasTheBitsOfStepWithAnyNormAndState) {
  World{3}.run([](const Communicator& comm) {
    expect_queued_alike(comm, comm, {});
    expect_queued_alike(comm, comm, {.amsgrad = true, .max_grad_norm = 1, .seed = 7});
    for (const double norm_type : {1.0, 2.0, 2.5, double{INFINITY}}) {
      expect_queued_alike(comm, comm,
                          {.groups = {{"2", {.beta1 = 0.5, .maximize = true}}},
                           .max_grad_norm = 0.5,
                           .norm_type = norm_type,
                           .state = StateFormat::fp32});
    }
  });
}

TEST(QueuedStep, HasTheBitsOfStepOnAnyRouteAndWire) {
  for (const Mode& mode : {kShm, kDirect, kPairs}) {
    World{3, mode, tiny_chunks()}.run([](const Communicator& comm) {
      for (const Wire wire : {Wire::exact, Wire::mxfp8})
        expect_queued_alike(comm, comm, {.max_grad_norm = 1, .wire = wire});
    });
  }
}

TEST(QueuedStep, TakesMoreParametersAndGroupsThanOneLaunch) {
  AdamWOptions options;
  for (int group = 210; group < 250; ++group)
    options.groups[std::to_string(group)] = {.weight_decay = group};
  World{1}.run([&](const Communicator& comm) {
    expect_queued_alike(comm, comm, options, std::vector<std::size_t>(250, 3));
  });
}

TEST(QueuedStep, OptimizersUnderOneScalerSkipAndClipTogether) {
  World{4}.run_in_groups(2, [](const Communicator& all, const Communicator& group) {
    AdamWOptions options = {.max_grad_norm = 1};
    if (all.rank() < 2) options.groups["2"] = {};
    expect_queued_alike(group, all, options);
  });
}

TEST(QueuedStep, AlternatesWithStepAndWithLoading) {
  const TemporaryFolder folder;
  World{2}.run([&](const Communicator& comm) {
    Twins twins(comm, comm, {.max_grad_norm = 1});
    Trainee& own = twins.queued;
    const auto queue = [&] {
      own.adam.set_lr(1e-3);
      return own.adam.queue_step(own.scaler, {.lr_factor = address_of(twins.lr_factor)});
    };
    for (int step = 0; step < Twins::kSteps; ++step) {
      twins.step(step, [&] {
        if (step == 5) {
          save_checkpoint(folder.path(), own.adam, own.scaler);
          queue();
          load_checkpoint(folder.path(), own.adam, own.scaler);
        }
        if (step % 2 != 0) return queue().get();
        own.adam.set_lr(1e-3 * twins.lr_factor.values()[0]);
        return own.adam.step(own.scaler);
      });
    }
    twins.expect_alike();
  });
}

TEST(QueuedStep, AWrongFactorIsAnErrorOnAllRanksAndChangesNothing) {
  World{2}.run([](const Communicator& comm) {
    Trainee own(comm, comm, {}, {500});
    own.fill(0, comm.rank());
    const std::vector before = fingerprint(own.adam);
    const auto failure = [&](ErrorCode code, float on_rank_1) {
      Elements factor = floats({comm.rank() == 1 ? on_rank_1 : 1});
      return error_of(code, [&] {
        static_cast<void>(own.adam.queue_step(own.scaler, {.lr_factor = address_of(factor)}).get());
      });
    };
    for (const float wrong : {-1.0F, NAN, INFINITY})
      EXPECT_THAT(failure(ErrorCode::invalid_argument, wrong),
                  HasSubstr("must be finite, and 0 or more"));
    EXPECT_THAT(failure(ErrorCode::mismatch, 2), HasSubstr("lr_factor"));
    EXPECT_EQ(fingerprint(own.adam), before);
    EXPECT_EQ(own.scaler.stats().steps, 0);
    EXPECT_TRUE(own.adam.queue_step(own.scaler).get().applied());
  });
}

TEST(QueuedStep, RefusesWhatOnlyTheHostCanDecide) {
  World{2}.run([](const Communicator& comm) {
    Trainee own(comm, comm, {}, {500});
    const auto refusal = [&] {
      return error_of(ErrorCode::invalid_argument, [&] { own.adam.queue_step(own.scaler); });
    };
    if (comm.rank() == 1) own.scaler.record(false);
    EXPECT_THAT(refusal(), HasSubstr("rank 1: the scaler has checked other gradients"));
    EXPECT_TRUE(own.adam.step(own.scaler).applied());

    own.adam.reduce(std::array<std::size_t, 1>{0}, own.scaler);
    own.scaler.set_mode(ScalerMode::off);
    EXPECT_THAT(refusal(), HasSubstr("when the step was opened"));

    Elements codes(DType::e4m3fn, 500);
    own.scaler.fp8().cast("x", TensorRole::forward, own.net.gradients[0].buffer(), codes.buffer());
    EXPECT_THAT(refusal(), HasSubstr("the scaler has fp8 tensors"));
  });
}

TEST(QueuedStep, TooManySkipsAreAnError) {
  World{2}.run([](const Communicator& comm) {
    Net net({500});
    net.set_gradient(0, Values(500, NAN));
    ShardedAdamW adam(comm, net.parameters());
    LossScaler scaler(comm, {.init_scale = 8, .max_consecutive_skips = 2});
    EXPECT_FALSE(adam.queue_step(scaler).get().applied());
    EXPECT_THAT(
        error_of(ErrorCode::diverged, [&] { static_cast<void>(adam.queue_step(scaler).get()); }),
        HasSubstr("max_consecutive_skips"));
    EXPECT_EQ(scaler.scale(), 2);
    EXPECT_THAT(net.weights_of(0), Each(0));
  });
}

TEST(QueuedStep, WaitsForARankThatIsNotReady) {
  World{2}.run([](const Communicator& comm) {
    Net net({500});
    net.set_gradient(0, Values(500, 1));
    ShardedAdamW adam(comm, net.parameters(), {.lr = 0.5});
    EXPECT_FALSE(adam.try_queue_step(comm.rank() == 0, nullptr));
    EXPECT_TRUE(adam.try_queue_step(true, nullptr).value().get().applied());
    EXPECT_THAT(net.weights_of(0), Each(testing::FloatNear(-0.5F, 1e-6F)));
  });
}

}  // namespace
}  // namespace mpx::test
