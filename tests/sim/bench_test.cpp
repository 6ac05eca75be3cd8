// Programs as their users run them, with the simulator in the place of CUDA and NCCL.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "support/folder.hpp"
#include "support/launch.hpp"

namespace mpx::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

json run_bench(int ranks, const std::string& arguments) {
  const TemporaryFile file;
  const TemporaryFolder messages;
  const Outcome run =
      launch(ranks, "simulated-bench " + arguments + " --device cuda -T 60 -J " + file.path(),
             "MPX_SIM_FOLDER=" + messages.path().string());
  EXPECT_EQ(run.status, 0) << run.out << run.err;
  EXPECT_THAT(run.out, HasSubstr("# GPU: simulated GPU"));
  json results = json::parse(file.text());
  EXPECT_EQ(results["device"], "cuda");
  EXPECT_EQ(results["ok"], true);
  return results;
}

TEST(Bench, ComparesASumWithNcclsAndACopy) {
  const json results = run_bench(3, "--sizes 8,600K -n 1 -w 0 -o avg --compare");
  EXPECT_EQ(results["algorithm"], "auto");
  const json& compare = results["results"][1]["compare"];
  for (const char* contender : {"mpx", "nccl", "nccl_pinned", "nccl_widened", "memcpy"})
    EXPECT_GT(compare[contender]["time_us"], 0) << contender;
  // One rounding to bf16 leaves 2^-9 / sqrt(3) times about 1.5. NCCL rounds at every hop.
  const double once = compare["mpx"]["error"];
  EXPECT_NEAR(once, 1.7e-3, 0.3e-3);
  EXPECT_NEAR(compare["nccl_widened"]["error"], once, 1e-4);
  EXPECT_GT(compare["nccl"]["error"], 1.2 * once);
  EXPECT_LT(compare["nccl"]["error"], 3 * once);
}

TEST(Bench, JudgesNcclsOwnAllreduceAndSweepsAWire) {
  EXPECT_EQ(run_bench(2, "check --impl nccl -d fp32,e4m3b15")["cases"].size(), 1);
  const json results = run_bench(2, "--sizes 100K -n 1 -w 0 --wire mxfp8 --compare")["results"];
  EXPECT_NEAR(results[0]["compare"]["mpx"]["error"], 0.035, 0.005);
}

TEST(Bench, HasBaselinesThatComputeTheSameCollective) {
  for (const std::string flags :
       {"--collective reduce_scatter -d fp16,e4m3fn,hif8 --out-dtype fp32",
        "--collective reduce_scatter -d bf16,int32",
        "--collective allgather -d fp32,bf16 --out-dtype bf16",
        "--collective broadcast -r 1 -d fp32,fp16 --out-dtype fp32"}) {
    const json results = run_bench(2, "--sizes 100K -n 1 -w 0 --compare " + flags);
    ASSERT_FALSE(results["results"].empty());
    for (const json& row : results["results"]) {
      const json& compare = row["compare"];
      EXPECT_EQ(compare.contains("nccl"), row["dtype"] != "hif8");
      for (const char* contender : {"nccl", "nccl_pinned", "nccl_widened"}) {
        if (!compare.contains(contender)) continue;
        EXPECT_LT(compare[contender]["error"], row["dtype"] == "e4m3fn" ? 0.05 : 0.003)
            << flags << ' ' << contender;
      }
    }
  }
}

TEST(Bench, ChecksSeveralRoundsOfTheUsualChunks) {
  const json results = run_bench(
      2, "check --collective allreduce -d fp32 --accum fp32,bf16 --algorithm auto,doubling");
  EXPECT_EQ(results["cases"].size(), 4);
}

TEST(Bench, StepsBesideABaselineThatGivesLikeWeights) {
  const TemporaryFolder folder;
  for (const std::string flags : {"-d bf16", "-d fp16 --state bf16", "-d fp32 --state fp32"}) {
    const json model =
        run_bench(2, "step --model split --parameters 100003 --tensors 7 -n 2 -w 1 --checkpoint " +
                         folder.path().string() + " " + flags)["models"][0];
    EXPECT_LT(model["distance"], flags.ends_with("fp32") ? 1e-3 : 0.2) << flags;
    for (const char* contender : {"mpx", "baseline"}) {
      for (const char* key : {"reduce_ms", "update_ms", "step_ms"})
        EXPECT_GT(model[contender][key], 0) << contender << key;
    }
  }
}

TEST(Bench, TimesEveryKernelBesideACopy) {
  const Outcome run = shell("\"" MPX_BIN_DIR "\"/simulated-kernel-bench 20K 1");
  ASSERT_EQ(run.status, 0) << run.err;
  EXPECT_EQ(lines_starting(run.out, "  sum of").size(), 16);
  EXPECT_EQ(lines_starting(run.out, "  AdamW").size(), 7);
  EXPECT_THAT(lines_starting(run.out, "  AdamW"), testing::Each(testing::EndsWith("missed")));
  EXPECT_EQ(lines_starting(run.out, "  NCCL group").size(), 2);
  EXPECT_EQ(lines_starting(run.out, "  allreduce of 4 KiB").size(), 5);
  EXPECT_EQ(shell("\"" MPX_BIN_DIR "\"/simulated-kernel-bench lots").status, 2);
}

TEST(Manual, TheSnippetsForGpusRun) {
  const TemporaryFolder messages;
  const Outcome run =
      launch(3, "simulated-manual", "MPX_TIMEOUT=60 MPX_SIM_FOLDER=" + messages.path().string());
  EXPECT_EQ(run.status, 0) << run.out << run.err;
}

}  // namespace
}  // namespace mpx::test
