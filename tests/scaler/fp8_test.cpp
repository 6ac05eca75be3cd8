#include <cmath>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using enum TensorRole;

std::vector<float> scales_after(Fp8Scaler& fp8, const std::vector<float>& amaxes) {
  std::vector<float> scales;
  for (const float amax : amaxes) {
    fp8.observe("x", forward, amax);
    fp8.update();
    scales.push_back(fp8.scale("x"));
  }
  return scales;
}

TEST(Fp8Scaler, ReadsItsHistoryByTheRuleAndKeepsTheMargin) {
  World{1}.run([](const Communicator& comm) {
    Fp8Scaler largest(comm, {.history_length = 3});
    EXPECT_THAT(scales_after(largest, {0}), ElementsAre(1));
    EXPECT_THAT(scales_after(largest, {2, 8, 4, 1, 1, 1}), ElementsAre(224, 56, 56, 56, 112, 448));
    Fp8Scaler recent(comm, {.amax_rule = parse_amax_rule("most_recent"), .margin = 2});
    EXPECT_THAT(scales_after(recent, {2, 8, 4}), ElementsAre(56, 14, 28));
    scales_after(recent, std::vector<float>(20, 1));
    EXPECT_EQ(recent.history("x").size(), 16);
  });
}

TEST(Fp8Scaler, GivesEachRoleTheRecipesType) {
  World{1}.run([](const Communicator& comm) {
    const auto types = [&](const char* recipe) {
      const Fp8Scaler fp8(comm, {parse_fp8_recipe(recipe)});
      return std::array{fp8.dtype(forward), fp8.dtype(gradient)};
    };
    EXPECT_THAT(types("e4m3"), ElementsAre(DType::e4m3fn, DType::e4m3fn));
    EXPECT_THAT(types("e5m2"), ElementsAre(DType::e5m2, DType::e5m2));
    EXPECT_THAT(types("hybrid"), ElementsAre(DType::e4m3fn, DType::e5m2));
  });
}

TEST(Fp8Scaler, KeepsAFiniteScaleThatIsTheSameOnAllRanks) {
  World{3}.run([](const Communicator& comm) {
    Fp8Scaler fp8(comm, {.history_length = 1});
    const float nan_on_one = comm.rank() == 1 ? NAN : 100;
    const auto largest_on_last = static_cast<float>(2 * comm.rank());
    EXPECT_THAT(scales_after(fp8, {largest_on_last, 0, INFINITY, nan_on_one}), testing::Each(112));
    for (const float amax : {1e-38F, 1e-45F, 3e38F}) {
      EXPECT_TRUE(std::isnormal(scales_after(fp8, {amax})[0]));
      EXPECT_TRUE(std::isnormal(fp8.inverse_scale("x")));
    }
  });
}

TEST(Fp8Scaler, SharesTensorsThatOnlySomeRanksSeeAndDoesNotAgeUnseenOnes) {
  World{3}.run([](const Communicator& comm) {
    Fp8Scaler fp8(comm, {.history_length = 2});
    fp8.observe("expert" + std::to_string(comm.rank()), gradient,
                static_cast<float>(1 << comm.rank()));
    scales_after(fp8, {1, 1, 1, 1});
    EXPECT_EQ(fp8.scale("expert0"), 57344);
    EXPECT_EQ(fp8.scale("expert2"), 14336);
    EXPECT_THAT(fp8.history("expert1"), ElementsAre(2));
  });
}

TEST(Fp8Scaler, UpdatesAllTensorsInOneCollective) {
  World{2}.run([](const Communicator& comm) {
    Fp8Scaler fp8(comm);
    std::uint64_t before = 0;
    for (int step = 0; step < 2; ++step) {
      for (int tensor = 0; tensor < 100; ++tensor) fp8.observe(std::to_string(tensor), forward, 1);
      before = comm.counters().calls;
      fp8.update();
    }
    EXPECT_EQ(comm.counters().calls - before, 1);
  });
}

TEST(Fp8Scaler, CastsWithTheEarlierScaleAndSaturates) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm);
    Fp8Scaler& fp8 = scaler.fp8();
    scales_after(fp8, {7});
    Elements values = floats({1, -14, 0.1F});
    Elements codes(DType::e4m3fn, 3);
    EXPECT_FALSE(fp8.cast("x", forward, values.buffer(), codes.buffer()).found_inf());
    convert(codes.buffer().times(fp8.inverse_scale("x")), values.buffer());
    EXPECT_THAT(values.values(), ElementsAre(1, -7, 6.5F / 64));

    scaler.record(false);
    scaler.update();
    EXPECT_EQ(fp8.scale("x"), 32) << "the loss scaler's update includes it";
    for (const float bad : {INFINITY, NAN}) {
      values.assign({1, 1, bad});
      Status status;
      EXPECT_TRUE(
          fp8.cast("x", forward, values.buffer(), codes.buffer(), {.status = &status}).found_inf());
      EXPECT_TRUE(status.found_inf());
      EXPECT_EQ(codes[2], 0x7F);
    }
  });
}

TEST(Fp8Scaler, MovesTheHistoryOfGradientsWithTheLossScale) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 4, .growth_interval = 1});
    scaler.fp8().observe("g", gradient, 12);
    scaler.fp8().observe("x", forward, 12);
    scaler.record(false);
    scaler.update();
    EXPECT_THAT(scaler.fp8().history("g"), ElementsAre(24));
    scaler.set_mode(ScalerMode::off);
    EXPECT_THAT(scaler.fp8().history("g"), ElementsAre(3));
    EXPECT_THAT(scaler.fp8().history("x"), ElementsAre(12));
  });
}

TEST(Fp8Scaler, RefusesWrongTypesNamesAndRoles) {
  World{2}.run([](const Communicator& comm) {
    Fp8Scaler fp8(comm);
    const auto refusal = [](const auto& call) {
      return error_of(ErrorCode::invalid_argument, call);
    };
    Elements codes(DType::e4m3fn, 0);
    EXPECT_THAT(refusal([&] { fp8.cast("x", gradient, codes.buffer(), codes.buffer()); }),
                HasSubstr("makes a gradient tensor e5m2"));
    EXPECT_THAT(refusal([&] { (void)fp8.inverse_scale("typo"); }),
                HasSubstr("no fp8 tensor 'typo'"));
    EXPECT_THAT(refusal([&] { fp8.observe("", forward, 1); }), HasSubstr("no name"));
    EXPECT_THAT(refusal([&] { fp8.observe("\xFF", forward, 1); }), HasSubstr("not UTF-8"));
    EXPECT_THAT(refusal([&] { fp8.observe("x", forward, -1); }), HasSubstr("amax is -1"));
    fp8.observe("x", comm.rank() == 0 ? forward : gradient, 1);
    EXPECT_THAT(refusal([&] { fp8.update(); }), HasSubstr("fp8 tensor 'x' has the role"));
    expect_usable(comm);
  });
}

}  // namespace
}  // namespace mpx::test
