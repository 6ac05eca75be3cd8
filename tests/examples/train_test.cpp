// The example trainer as its users run it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "support/folder.hpp"
#include "support/launch.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

class Trainer : public testing::Test {
 protected:
  // Eight words of eight bytes in random order: ln(8) / 8 = 0.26 nats per byte.
  void SetUp() override {
    const std::array<std::string, 8> words = {"allgood ", "buckets ", "compute ", "dividen ",
                                              "epsilon ", "factors ", "gathers ", "halving "};
    std::mt19937 random(1);
    std::string text;
    while (text.size() < 20'000) text += words[random() % words.size()];
    write_file(folder.path() / "text", text);
  }

  Outcome train(int ranks, const std::string& flags) {
    return launch(
        ranks, "train " + (folder.path() / "text").string() + " --steps 150 --batch 32 " + flags);
  }

  static double number_after(const Outcome& run, const std::string& label) {
    EXPECT_EQ(run.status, 0) << run.out << run.err;
    return std::stod(run.out.substr(run.out.rfind(label) + label.size()));
  }

  TemporaryFolder folder;
};

TEST_F(Trainer, LearnsOnALossyWireAndResumesWithItsFeedback) {
  const std::string flags = "--wire mxfp8 --error-feedback";
  const double whole = number_after(train(2, flags), "held-out loss ");
  EXPECT_NEAR(whole / number_after(train(2, ""), "held-out loss "), 1, 0.02);
  const std::string saving = flags + " --checkpoint " + (folder.path() / "saved").string();
  train(2, saving + " --stop-at 70");
  const Outcome resumed = train(2, saving);
  EXPECT_THAT(resumed.out, HasSubstr("resumed after step 70"));
  EXPECT_EQ(number_after(resumed, "held-out loss "), whole);
  EXPECT_EQ(train(3, saving).status, 0);
}

TEST_F(Trainer, LearnsUnderEveryPolicyAndStateFormat) {
  for (const char* flags :
       {"--policy fp32 --state fp32", "--policy fp16 --state fp16", "--policy bf16 --state bf16",
        "--policy O1 --state hif8", "", "--policy fp8 --state mxfp8"}) {
    const Outcome run = train(2, flags);
    EXPECT_NEAR(number_after(run, "held-out loss"), 0.29, 0.05) << flags;
    EXPECT_GT(number_after(run, "bytes per rank:"), 0);
  }
}

TEST_F(Trainer, ReachesWithin2PercentOfFp32StatesLossInEveryFormat) {
#ifdef MPX_SANITIZED
  GTEST_SKIP() << "its 21 runs are too slow under a sanitizer; a shorter test has every format";
#endif
  if (!fs::exists("/usr/share/common-licenses")) GTEST_SKIP() << "the default text is not here";
  const auto mean_loss = [](const std::string& state) {
    double sum = 0;
    for (const char* seed : {"1", "2", "3"})
      sum += number_after(
          launch(2, "train --steps 500 --batch 64 --state " + state + " --seed " + seed),
          "held-out loss");
    return sum / 3;
  };
  const double exact = mean_loss("fp32");
  for (const char* state : {"bf16", "fp16", "fp8", "hif8", "mxfp8", "adaptive8"})
    EXPECT_NEAR(mean_loss(state) / exact, 1, 0.02) << state;
}

TEST_F(Trainer, BacksOffFromTooHighAScaleAndConverges) {
  const Outcome run = train(3, "--policy fp16 --init-scale 1e12");
  EXPECT_NEAR(number_after(run, "held-out loss"), 0.29, 0.05);
  const double skipped = number_after(run, "skipped");
  EXPECT_GT(skipped, 15);
  EXPECT_NEAR(number_after(run, "scale"), 1e12 / std::exp2(skipped), 1);
}

TEST_F(Trainer, ResumesExactlyAndOnAnotherNumberOfRanks) {
  const std::string policy = "--policy fp8 ";
  const double straight = number_after(train(2, policy), "held-out loss");
  for (const int ranks : {2, 3}) {
    const std::string flags =
        policy + "--checkpoint " + (folder.path() / std::to_string(ranks)).string();
    EXPECT_GT(number_after(train(2, flags + " --stop-at 20"), "held-out loss"), straight + 0.1);
    const Outcome resumed = train(ranks, flags);
    EXPECT_THAT(resumed.out, HasSubstr("resumed after step 20, which was saved on 2 ranks"));
    EXPECT_NEAR(number_after(resumed, "held-out loss"), straight, ranks == 2 ? 0 : 0.02);
  }
}

TEST_F(Trainer, GoesFrom4RanksTo2To1AndEndsWithTheBitsOfAnUnbrokenRun) {
  const auto masters_after = [&](const std::string& name,
                                 const std::vector<std::pair<int, int>>& legs) {
    const std::string saved = folder.path() / name;
    for (const auto& [ranks, stop] : legs) {
      const Outcome run = train(
          ranks, "--policy fp16 --init-scale 1e9 --state adaptive8 --micro-batches 8 --stop-at " +
                     std::to_string(stop) + " --checkpoint " + saved);
      EXPECT_GT(number_after(run, "skipped"), 5);
    }
    const Outcome run =
        shell(MPX_BIN_DIR "/mpx-checkpoint export --fp32 " + saved + " " + saved + ".st");
    EXPECT_EQ(run.status, 0) << run.err;
    return read_file(saved + ".st");
  };
  const std::string unbroken = masters_after("whole", {{4, 60}});
  EXPECT_TRUE(masters_after("broken", {{4, 20}, {2, 40}, {1, 60}}) == unbroken);
  EXPECT_FALSE(masters_after("shorter", {{1, 59}}) == unbroken);
}

TEST_F(Trainer, SaysWhatIsWrongOnce) {
  for (const auto& [flags, message] : std::vector<std::pair<std::string, std::string>>{
           {"--state int4", "--state: unknown state format"},
           {"--steps many", "not a whole number"},
           {"nowhere.txt", "cannot read nowhere.txt"}}) {
    const Outcome run = train(2, flags);
    EXPECT_EQ(run.status, 2);
    EXPECT_THAT(lines_starting(run.err, "train: "), testing::ElementsAre(HasSubstr(message)));
  }
}

}  // namespace
}  // namespace mpx::test
