// mpx-bench step as its users run it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "step/shapes.hpp"
#include "support/folder.hpp"
#include "support/launch.hpp"

namespace mpx::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

TEST(StepBench, HasTheShapesOfGpt2Small) {
  EXPECT_EQ(bench::gpt2_model().counts.size(), 148);
  EXPECT_EQ(bench::gpt2_model().parameters(), 124'439'808);
}

TEST(StepBench, ReportsEachPhaseAndContenderAndTheBytesHeld) {
  const TemporaryFile file;
  const TemporaryFolder folder;
  const Outcome run =
      launch(2, "mpx-bench step --model flat,split --parameters 1M --tensors 100 -n 2 -w 1 -J " +
                    file.path() + " --checkpoint " + folder.path().string());
  ASSERT_EQ(run.status, 0) << run.out << run.err;
  EXPECT_EQ(lines_starting(run.out, "  ").size(), 8);
  EXPECT_THAT(folder.files(), testing::IsEmpty());
  const json models = json::parse(file.text())["models"];
  EXPECT_EQ(models[0]["mpx"]["bytes"]["moments"], (1 << 19) * 2 + (1 << 12) * 8);
  EXPECT_EQ(models[0]["baseline"]["bytes"]["total"], 12 << 20);
  EXPECT_EQ(models[1]["tensors"], 100);
  EXPECT_GT(models[1]["over_flat"], 0);
  for (const char* key : {"reduce_ms", "agree_ms", "update_ms", "gather_ms", "step_ms"})
    EXPECT_GT(models[1]["mpx"][key], 0) << key;
  for (const char* contender : {"baseline", "bucketed", "memcpy"})
    EXPECT_GT(models[0][contender]["ratio"], 0);
  EXPECT_GT(models[0]["load_ms"], 0);
}

TEST(StepBench, AgreesWithItsBaselineInEveryType) {
  for (const std::string flags :
       {"-d fp32 --state fp32", "-d fp16 --state hif8", "--state mxfp8 --algorithm direct"}) {
    const TemporaryFile file;
    const Outcome run =
        launch(3, "mpx-bench step --model split --parameters 10001 --tensors 7 -n 3 -J " +
                      file.path() + " " + flags);
    ASSERT_EQ(run.status, 0) << run.out << run.err;
    EXPECT_LT(json::parse(file.text())["models"][0]["distance"],
              flags.ends_with("fp32") ? 1e-3 : 0.15)
        << flags;
  }
}

TEST(StepBench, RefusesBadFlags) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--model bert", "flat, split, gpt2"},
      {"-d e4m3fn", "weights are bf16, fp16 or fp32"},
      {"--parameters 1000G", "which has"},
      {"--parameters 1K --model flat --checkpoint /nowhere", "cannot write in /nowhere"}};
  for (const auto& [flags, message] : cases) {
    const Outcome run =
        launch(2, "mpx-bench step " + flags, "OMPI_MCA_odls_base_sigkill_timeout=0");
    EXPECT_EQ(run.status, 2) << flags;
    EXPECT_THAT(run.err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace mpx::test
