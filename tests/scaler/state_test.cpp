#include <nlohmann/json.hpp>

#include "support/expectations.hpp"
#include "support/resaved.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

void run_steps(LossScaler& scaler, std::string_view steps) {
  for (const char step : steps) {
    float gradient = 0.1F;
    scaler.grad_norm(std::array{Buffer{&gradient, 1}});
    scaler.fp8().observe("x", TensorRole::gradient,
                         0.3F * static_cast<float>(1 + scaler.stats().steps));
    scaler.record(step == 'x');
    scaler.update();
  }
}

TEST(ScalerState, ResumesInTheMiddleOfAnInterval) {
  World{2}.run([](const Communicator& comm) {
    LossScaler saved(comm, {.init_scale = 8, .growth_interval = 5});
    run_steps(saved, "...");
    LossScaler loaded(comm);
    loaded.load_state(saved.save_state());
    run_steps(loaded, ".");
    EXPECT_EQ(loaded.scale(), 8);
    run_steps(loaded, ".");
    EXPECT_EQ(loaded.scale(), 16);
  });
}

TEST(ScalerState, IsWholeEvenAfterAnEditorHasSavedItAgain) {
  World{2}.run([](const Communicator& comm) {
    const LossScalerOptions options{ScalerMode::dynamic,
                                    100,
                                    1.1,
                                    0.7,
                                    3,
                                    0.25,
                                    INFINITY,
                                    2,
                                    50,
                                    {Fp8Recipe::e5m2, 4, AmaxRule::most_recent, 1}};
    LossScaler saved(comm, options);
    run_steps(saved, "..x...x.");
    const std::string state = saved.save_state();
    run_steps(saved, "x....");
    for (const std::string& text : resaved(state)) {
      LossScaler loaded(comm);
      loaded.load_state(text);
      EXPECT_EQ(loaded.options().max_consecutive_skips, 50);
      EXPECT_EQ(loaded.fp8().history("x").size(), 4);
      run_steps(loaded, "x....");
      EXPECT_EQ(loaded.scale(), saved.scale());
      EXPECT_EQ(loaded.fp8().scale("x"), saved.fp8().scale("x"));
      EXPECT_EQ(loaded.stats().recent_overflow_rate, 3.0 / 13);
      EXPECT_EQ(loaded.save_state(), saved.save_state());
    }
  });
}

TEST(ScalerState, ReadsAndWritesGradScalersKeys) {
  const Json theirs = {{"scale", 0x1p30},
                       {"growth_factor", 4.0},
                       {"backoff_factor", 0.25},
                       {"growth_interval", 7},
                       {"_growth_tracker", 6}};
  World{2}.run([&](const Communicator& comm) {
    LossScaler scaler(comm, {.hysteresis = 1, .max_consecutive_skips = 9});
    scaler.load_state(theirs.dump());
    const Json ours = Json::parse(scaler.save_state());
    for (const auto& item : theirs.items()) EXPECT_EQ(ours[item.key()], item.value());
    EXPECT_EQ(scaler.options().max_consecutive_skips, 9);
    run_steps(scaler, ".");
    EXPECT_EQ(scaler.scale(), 0x1p30F) << "above the ceiling, it neither grows nor drops";
    run_steps(scaler, "x");
    EXPECT_EQ(scaler.scale(), 0x1p28F);
  });
}

TEST(ScalerState, ThatIsBadOnOneRankChangesNothingOnAny) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm);
    const Json fresh = Json::parse(scaler.save_state());
    run_steps(scaler, "x.");
    const std::string before = scaler.save_state();
    const auto patched = [&](const char* patch) {
      Json json = fresh;
      json.merge_patch(Json::parse(patch));
      return json.dump();
    };
    const std::vector<std::pair<std::string, std::string>> cases = {
        {"", "not valid at byte"},
        {"[1]", "is not an object"},
        {"{}", "has no 'scale'"},
        {std::string(100000, '['), "nested too deeply"},
        {std::string("\xFF\xFE{\0}\0", 6), "UTF-16"},
        {patched(R"({"scale": 0})"), "scale is 0"},
        {patched(R"({"scale": 1e300})"), "scale is inf"},
        {patched(R"({"scale": "big"})"), "'scale' is not a number"},
        {patched(R"({"growth_interval": 2.5})"), "not a whole number"},
        {patched(R"({"_growth_tracker": -1})"), "is negative"},
        {patched(R"({"hysteresis": null})"), "has no 'hysteresis'"},
        {patched(R"({"mode": "wild"})"), "unknown scaler mode 'wild'"},
        {patched(R"({"version": 2})"), "load it with a newer mpx"},
        {patched(R"({"fp8": {"tensors": {"x": {"role": "forward", "history": [0]}}}})"),
         "amax of 0"}};
    for (const auto& bad : cases) {
      const std::string message = error_of(ErrorCode::format, [&] {
        scaler.load_state(comm.rank() == 1 ? bad.first : fresh.dump());
      });
      EXPECT_THAT(message, HasSubstr(bad.second));
    }
    EXPECT_THAT(
        error_of(ErrorCode::mismatch,
                 [&] {
                   scaler.load_state(comm.rank() == 1 ? patched(R"({"scale": 2})") : fresh.dump());
                 }),
        HasSubstr("scale differs: rank 0 has 65536, rank 1 has 2"));
    EXPECT_EQ(scaler.save_state(), before);
  });
}

}  // namespace
}  // namespace mpx::test
