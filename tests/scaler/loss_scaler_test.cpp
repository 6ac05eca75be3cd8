#include <cmath>
#include <thread>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;

// The scale after each step. `x` is an overflow on the last rank.
std::vector<float> scales_after(const Communicator& comm, LossScaler& scaler,
                                std::string_view steps) {
  std::vector<float> scales;
  for (const char step : steps) {
    scaler.record(step == 'x' && comm.rank() == comm.size() - 1);
    EXPECT_EQ(scaler.update(), step != 'x');
    scales.push_back(scaler.scale());
  }
  return scales;
}

TEST(LossScaler, FollowsGradScalerExactly) {
  // get_scale() of torch.amp.GradScaler, with these options and overflows.
  const std::vector<float> recorded = {
      1000,        1000,        1700,        1700,        510,         510,         510,
      867,         260.100006F, 78.0299988F, 78.0299988F, 78.0299988F, 132.651001F, 132.651001F,
      132.651001F, 225.506699F, 67.6520081F, 67.6520081F, 20.2956028F, 20.2956028F, 20.2956028F,
      34.5025253F, 34.5025253F, 34.5025253F, 58.6542931F, 58.6542931F};
  World{3}.run([&](const Communicator& comm) {
    LossScaler scaler(
        comm,
        {.init_scale = 1000, .growth_factor = 1.7, .backoff_factor = 0.3, .growth_interval = 3});
    EXPECT_THAT(scales_after(comm, scaler, "....x...xx......x.x......."),
                ElementsAreArray(recorded));
  });
}

TEST(LossScaler, HasTheUsualDefaults) {
  World{1}.run([](const Communicator& comm) {
    LossScaler scaler(comm);
    const std::vector<float> scales = scales_after(comm, scaler, std::string(2000, '.') + "x");
    EXPECT_THAT((std::array{scales[1998], scales[1999], scales[2000]}),
                ElementsAre(65536, 131072, 65536));
  });
}

TEST(LossScaler, WithHysteresisBacksOffFromThatOverflowSinceItLastGrew) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 64, .growth_interval = 2, .hysteresis = 2});
    EXPECT_THAT(scales_after(comm, scaler, "x.x.x..xx"),
                ElementsAre(64, 64, 32, 32, 16, 16, 32, 32, 16));
  });
}

TEST(LossScaler, SkipsAndHalvesEverywhereForInfOnOneLateRank) {
  for (const Mode& mode : all_modes()) {
    World{3, mode}.run([](const Communicator& comm) {
      LossScaler scaler(comm);
      Elements gradient = floats({comm.rank() == 2 ? INFINITY : 1});
      if (comm.rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(50));
      scaler.allreduce(std::array{gradient.buffer()});
      EXPECT_FALSE(scaler.step([] { ADD_FAILURE() << "the step ran"; }));
      EXPECT_EQ(scaler.scale(), 32768);
    });
  }
}

TEST(LossScaler, StaysAtItsFloorAndSaysSoAndStaysAtItsCeiling) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.growth_interval = 1});
    scales_after(comm, scaler, std::string(16, 'x'));
    EXPECT_FALSE(scaler.stats().at_floor) << "the last overflow was at scale 2";
    EXPECT_EQ(scales_after(comm, scaler, std::string(184, 'x')).back(), 1);
    EXPECT_TRUE(scaler.stats().at_floor);
    EXPECT_EQ(scales_after(comm, scaler, std::string(200, '.')).back(), 0x1p24F);
    EXPECT_FALSE(scaler.stats().at_floor);
    EXPECT_EQ(scaler.stats().growths, 24);
  });
}

TEST(LossScaler, TurnsTooManySkipsInARowIntoAnErrorOnEveryRank) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 4, .max_consecutive_skips = 3});
    scales_after(comm, scaler, "xx.xx");
    scaler.record(comm.rank() == 0);
    EXPECT_THAT(error_of(ErrorCode::diverged, [&] { scaler.update(); }),
                testing::ContainsRegex("3 steps in a row.*floor"));
    EXPECT_EQ(scaler.stats().overflows, 5);
    scales_after(comm, scaler, ".x");
  });
}

TEST(LossScaler, CountsAndSkipsInEveryModeAndKeepsItsScaleWhileOff) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 8, .growth_interval = 2});
    EXPECT_THAT(scales_after(comm, scaler, "x."), ElementsAre(4, 4));
    scaler.set_mode(ScalerMode::off);
    EXPECT_THAT(scales_after(comm, scaler, "x..."), ElementsAre(1, 1, 1, 1));
    scaler.set_mode(parse_scaler_mode("static"));
    EXPECT_THAT(scales_after(comm, scaler, "x..."), ElementsAre(4, 4, 4, 4));
    scaler.set_mode(ScalerMode::dynamic);
    EXPECT_THAT(scales_after(comm, scaler, "."), ElementsAre(8));
    EXPECT_EQ(scaler.stats().overflows, 3);

    scaler.record(false);
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { scaler.set_mode(ScalerMode::off); }),
                HasSubstr("a step is under way"));
  });
}

TEST(LossScaler, KeepsStatisticsUntilItIsReset) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 1024, .growth_interval = 120});
    scales_after(comm, scaler, "xx");
    for (int step = 1; step <= 195; ++step) {
      Elements gradient = floats({static_cast<float>(step)});
      scaler.grad_norm(std::array{gradient.buffer()});
      scaler.update();
    }
    scales_after(comm, scaler, "xxx");
    const ScalerStats stats = scaler.stats();
    EXPECT_EQ(stats.scale, 64);
    EXPECT_EQ(stats.steps, 200);
    EXPECT_EQ(stats.overflows, 5);
    EXPECT_EQ(stats.overflow_rate, 0.025);
    EXPECT_EQ(stats.recent_overflow_rate, 0.03);
    EXPECT_EQ(stats.consecutive_skips, 3);
    EXPECT_EQ(stats.growths, 1);
    EXPECT_TRUE(stats.last_found_inf);
    EXPECT_EQ(stats.mean_grad_norm, 98);
    EXPECT_EQ(stats.largest_grad_norm, 195);
    EXPECT_EQ(stats.recent_mean_grad_norm, 145.5);

    scaler.reset();
    EXPECT_EQ(scaler.save_state(), LossScaler(comm, scaler.options()).save_state());
    EXPECT_EQ(scaler.scale(), 1024);
  });
}

TEST(LossScaler, RefusesASecondUpdateInOneStep) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm);
    if (comm.rank() == 1) scaler.record(false);
    int runs = 0;
    EXPECT_TRUE(scaler.step([&] { ++runs; }));
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { scaler.update(); }),
                HasSubstr("no gradient was checked"));
    EXPECT_EQ(runs, 1);
    EXPECT_EQ(scaler.stats().steps, 1);
  });
}

TEST(LossScaler, NamesWhatTheRanksDisagreeOn) {
  World{3}.run([](const Communicator& comm) {
    EXPECT_EQ(
        error_of(ErrorCode::mismatch,
                 [&] { LossScaler(comm, {.init_scale = comm.rank() == 1 ? 2048.0 : 1024.0}); }),
        "LossScaler: init_scale differs: ranks 0, 2 have 1024, rank 1 has 2048");
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { LossScaler(comm, {.fp8 = {.margin = comm.rank()}}); }),
        HasSubstr("margin differs"));
    LossScaler scaler(comm);
    EXPECT_THAT(
        error_of(ErrorCode::mismatch,
                 [&] { comm.rank() == 0 ? scaler.reset() : scaler.set_mode(ScalerMode::off); }),
        HasSubstr(
            "the call differs: rank 0 has LossScaler::reset, ranks 1-2 have LossScaler::set_mode"));
    expect_usable(comm);
  });
}

TEST(LossScaler, RefusesOneRanksBadOptionOnAll) {
  const std::vector<std::pair<LossScalerOptions, std::string>> cases = {
      {{.init_scale = NAN}, "init_scale is nan"},
      {{.init_scale = 0}, "init_scale is 0"},
      {{.init_scale = 0x1p30}, "to max_scale"},
      {{.growth_factor = 1}, "growth_factor is 1"},
      {{.backoff_factor = 1}, "backoff_factor is 1"},
      {{.growth_interval = 0}, "growth_interval is 0"},
      {{.max_scale = 0.5}, "max_scale is 0.5"},
      {{.hysteresis = 0}, "hysteresis is 0"},
      {{.max_consecutive_skips = -1}, "max_consecutive_skips is -1"},
      {{.fp8 = {.history_length = 0}}, "history_length is 0"}};
  World{2}.run([&](const Communicator& comm) {
    for (const auto& bad : cases) {
      const std::string message = error_of(ErrorCode::invalid_argument, [&] {
        LossScaler(comm, comm.rank() == 1 ? bad.first : LossScalerOptions());
      });
      EXPECT_THAT(message, testing::AllOf(HasSubstr("rank 1: "), HasSubstr(bad.second)));
    }
  });
}

}  // namespace
}  // namespace mpx::test
