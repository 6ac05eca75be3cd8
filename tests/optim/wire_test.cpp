// Gradients on a lossy wire.
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

const std::vector<std::size_t> kWireCounts = {3000, 0, 130, 1500};

// With beta1 = 0, the first moment is the latest mean gradient.
struct Training {
  Training(const Communicator& comm, bool feeds_back, Wire wire = Wire::mxfp8)
      : rank(comm.rank()),
        adam(comm, net.parameters(), {.beta1 = 0, .wire = wire, .state = StateFormat::fp32}) {
    if (feeds_back) adam.set_error_feedback(feedback);
  }

  void fill(int step, float factor = 1) {
    for (std::size_t i = 0; i < kWireCounts.size(); ++i)
      net.set_gradient(i, normal(kWireCounts[i], 100 * step + 10 * i + rank, factor));
  }
  bool step(int step) {
    fill(step);
    return adam.step().applied();
  }
  std::vector<NamedBuffer> buffers() const { return {{"feedback", feedback.state(), true}}; }

  int rank;
  Net net{kWireCounts};
  ShardedAdamW adam;
  ErrorFeedback feedback;
};

TEST(OptimizerWire, RoundsTheGradientsOnceAndFeedbackCancelsThat) {
  World{3, kPairs}.run([](const Communicator& comm) {
    constexpr int kSteps = 40;
    std::vector<double> exact;
    for (int rank = 0; rank < 3; ++rank) add_to(exact, normal(kWireCounts[0], rank), 1.0 / 3);
    for (const bool feeds_back : {false, true}) {
      Training run(comm, feeds_back);
      std::vector<double> mean;
      for (int step = 0; step < (feeds_back ? kSteps : 1); ++step) {
        run.step(0);
        add_to(mean, state_of(run.adam, 0, StateKind::first_moment), feeds_back ? 1.0 / kSteps : 1);
      }
      EXPECT_NEAR(relative_error(mean, exact), feeds_back ? 0 : 0.0265, 0.002);
    }
  });
}

TEST(OptimizerWire, BucketsAndSkippedOrDiscardedStepsChangeNoBit) {
  World{3, kPairs, tiny_chunks()}.run([](const Communicator& comm) {
    Training plain(comm, true);
    Training troubled(comm, true);
    for (int step = 0; step < 3; ++step) {
      // Too large for the norm but finite, and then with one parameter absent and one NaN.
      troubled.fill(7, 1e30F);
      EXPECT_FALSE(troubled.adam.step().applied());
      troubled.adam.set_gradient(0, {});
      troubled.net.gradients[3].set(5, comm.rank() == 1 ? 0x7FC00000 : 0);
      EXPECT_FALSE(troubled.adam.step().applied());
      troubled.adam.set_gradient(0, troubled.net.gradients[0].buffer());
      troubled.adam.reduce(std::array<std::size_t, 1>{0});
      troubled.adam.discard();

      troubled.fill(step);
      troubled.adam.reduce(std::array<std::size_t, 2>{3, 2});
      EXPECT_TRUE(troubled.adam.step().applied());
      EXPECT_TRUE(plain.step(step));
    }
    EXPECT_EQ(fingerprint(troubled.adam), fingerprint(plain.adam));
    EXPECT_EQ(bytes_of(troubled.feedback.state()), bytes_of(plain.feedback.state()));
  });
}

TEST(OptimizerWire, FeedbackSurvivesAChangeOfTheLossScale) {
  World{3, kPairs}.run([](const Communicator& comm) {
    Training plain(comm, true);
    Training scaled(comm, true);
    LossScaler scaler(comm, {.init_scale = 4, .growth_interval = 1});
    for (int step = 0; step < 4; ++step) {
      scaled.fill(step, scaler.scale());
      scaled.adam.step(scaler);
      plain.step(step);
    }
    EXPECT_EQ(scaler.scale(), 64);
    EXPECT_EQ(fingerprint(scaled.adam), fingerprint(plain.adam));
  });
}

TEST(OptimizerWire, ACheckpointWithTheFeedbackResumesBitForBit) {
  const TemporaryFolder folder;
  World{3, kPairs}.run([&](const Communicator& comm) {
    Training first(comm, true);
    first.step(0);
    save_checkpoint(folder.path(), first.adam, first.buffers());
    first.step(1);
    for (const bool with_feedback : {true, false}) {
      Training second(comm, true, Wire::exact);
      load_checkpoint(folder.path(), second.adam,
                      with_feedback ? second.buffers() : std::vector<NamedBuffer>());
      EXPECT_EQ(second.adam.options().wire, Wire::mxfp8);
      second.step(1);
      EXPECT_EQ(fingerprint(second.adam) == fingerprint(first.adam), with_feedback);
    }
  });
  World{2}.run([&](const Communicator& comm) {
    Training other(comm, true);
    EXPECT_FALSE(load_checkpoint(folder.path(), other.adam, other.buffers()).buffers[0].loadable);
    EXPECT_TRUE(other.step(1));
  });
}

TEST(OptimizerWire, ResidualsNeverLandOnOtherParameters) {
  const TemporaryFolder folder;
  World{2}.run([&](const Communicator& comm) {
    Net net({256, 256});
    std::vector<Parameter> parameters = net.parameters();
    ShardedAdamW first(comm, parameters, {.wire = Wire::int8});
    const ErrorFeedback saved;
    first.set_error_feedback(saved);
    save_checkpoint(folder.path(), first, {{"feedback", saved.state(), true}});

    std::swap(parameters[0], parameters[1]);
    ShardedAdamW swapped(comm, parameters);
    error_of(ErrorCode::invalid_argument, [&] { swapped.set_error_feedback(saved); });
    const ErrorFeedback loaded;
    swapped.set_error_feedback(loaded);
    load_checkpoint(folder.path(), swapped, {{"feedback", loaded.state(), true}});
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { swapped.step(); }),
                HasSubstr("it has served another call"));
  });
}

TEST(OptimizerWire, AScalerRefusesAFeedbackTwiceInAStep) {
  World{2}.run([](const Communicator& comm) {
    Net net({256, 256});
    LossScaler scaler(comm);
    ErrorFeedback feedback;
    const auto reduce = [&](int i) {
      scaler.allreduce(std::vector{net.gradients[i].buffer()},
                       {.wire = Wire::int8, .feedback = &feedback});
    };
    reduce(0);
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { reduce(1); }),
                HasSubstr("give each call its own"));
  });
}

TEST(OptimizerWire, ItsFeedbackServesNothingElse) {
  World{2}.run([](const Communicator& comm) {
    Training run(comm, true);
    ErrorFeedback used;
    const Buffer data = run.net.gradients[0].buffer();
    comm.allreduce(data, {.wire = Wire::fp8, .feedback = &used});
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { run.adam.set_error_feedback(used); }),
                HasSubstr("it has served another call"));
    EXPECT_THAT(
        error_of(ErrorCode::invalid_argument,
                 [&] { comm.allreduce(data, {.wire = Wire::fp8, .feedback = &run.feedback}); }),
        HasSubstr("belongs to an optimizer"));
    EXPECT_TRUE(run.step(0));
  });
}

}  // namespace
}  // namespace mpx::test
