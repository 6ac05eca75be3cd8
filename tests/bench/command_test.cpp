// mpx-bench as its users run it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "bench/output.hpp"

namespace mpx::test {
namespace {

using nlohmann::json;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

TEST(Sweep, PrintsTheTableAndFooterOfNcclTests) {
  const Outcome run = launch(
      2, "mpx-bench -b 8 -e 1.5K -f 4 -g 1 -t 1 -G 0 -n 3 -w 1 -c 1 -o avg -d half -a 3 -T 60");
  ASSERT_EQ(run.status, 0) << run.err;
  EXPECT_EQ(run.err, "");
  EXPECT_THAT(column(run.out, 0), ElementsAre("8", "32", "128", "512"));
  for (const Row& row : rows_of(run.out)) {
    const auto number = testing::MatchesRegex("[0-9]+\\.[0-9]+");
    EXPECT_THAT(row, ElementsAre(testing::_, std::to_string(std::stoi(row[0]) / 2), "fp16", "avg",
                                 "-1", number, number, number, "0", number, number, number, "0"));
  }
  EXPECT_THAT(run.out, ContainsRegex("out-of-place +in-place\n# +size +count +type +redop +root( "
                                     "+time +algbw +busbw +#wrong){2}\n"));
  EXPECT_THAT(run.out, ContainsRegex(
                           "\n# Out of bounds values : 0 OK\n# Avg bus bandwidth    : [0-9.]+\n$"));
}

TEST(Sweep, StepsByBytesAndSkipsChecksWhenTold) {
  const Outcome run = launch(1, "mpx-bench -b 0 -e 2KiB -i 1kb -c 0 -n 1 -T 0");
  EXPECT_THAT(column(run.out, 0), ElementsAre("0", "1024", "2048"));
  EXPECT_THAT(column(run.out, 12), testing::Each("N/A"));
}

TEST(Sweep, CountsAndBandwidthsFollowNcclTests) {
  const std::vector<std::tuple<std::string, int, double>> cases = {
      {"all_reduce", 3000, 4.0 / 3},
      {"reduce-scatter", 1000, 2.0 / 3},
      {"allgather", 1000, 2.0 / 3},
      {"broadcast -r 2", 3000, 1}};
  for (const auto& [collective, count, factor] : cases) {
    const json row =
        results_of(3, "mpx-bench --sizes 6001 -n 2 --collective " + collective)["results"][0];
    EXPECT_EQ(row["size"], 6000);
    EXPECT_EQ(row["count"], count);
    const json& timed = row["in_place"];
    EXPECT_DOUBLE_EQ(timed["algbw"], 6000 / timed["time_us"].get<double>() / 1000);
    EXPECT_DOUBLE_EQ(timed["busbw"], timed["algbw"].get<double>() * factor);
    EXPECT_EQ(timed["wrong"], 0);
  }
}

TEST(Sweep, RunsEveryTypeAndOpThatExists) {
  const json all = results_of(2, "mpx-bench --sizes 4K -d all -o all --accum native -n 1 -w 0");
  EXPECT_EQ(all["results"].size(), 8 * 4 + 2 * 3);
  EXPECT_EQ(all["wrong"], 0);
  const json wide = results_of(
      2, "mpx-bench --sizes 4K -d e5m2 --accum fp8 --out-dtype float -n 1")["results"][0];
  EXPECT_EQ(wide["accum"], "e5m2");
  EXPECT_EQ(wide["out_dtype"], "fp32");
  EXPECT_TRUE(wide["in_place"].is_null());
}

TEST(Sweep, ComparesWithEachBaselineAndShowsItsError) {
  const json compare =
      results_of(8, "mpx-bench --sizes 64K -n 1 -w 0 --compare")["results"][0]["compare"];
  // Rounding once to 8 bits leaves about 2^-9 of a value. Rounding at each hop leaves more.
  EXPECT_NEAR(compare["mpx"]["error"], 0.0017, 0.0003);
  EXPECT_NEAR(compare["mpi_widened"]["error"], compare["mpx"]["error"], 1e-5);
  EXPECT_NEAR(compare["mpi_user_op"]["error"], 0.0033, 0.001);
  EXPECT_LT(compare["mpi_fp32_same_bytes"]["error"], 1e-6);
  EXPECT_LT(compare["mpi_fp32_same_count"]["error"], 1e-6);
  EXPECT_TRUE(compare["memcpy"]["error"].is_null());
  for (const json& contender : compare) {
    EXPECT_DOUBLE_EQ(contender["ratio"],
                     contender["time_us"].get<double>() / compare["mpx"]["time_us"].get<double>());
  }
}

TEST(Sweep, BaselinesComputeTheSameCollective) {
  for (const std::string flags :
       {"--collective allgather", "--collective allgather --out-dtype fp16",
        "--collective broadcast -r 1", "--collective reduce_scatter -o avg --out-dtype fp32",
        "-o max -d e5m2", "-d int32", "-d fp32 -o avg"}) {
    const json compare =
        results_of(2, "mpx-bench --sizes 8K -n 1 -w 0 --compare " + flags)["results"][0]["compare"];
    EXPECT_GE(compare.size(), 3) << flags;
    for (const auto& [name, contender] : compare.items()) {
      if (name == "memcpy") continue;
      EXPECT_LT(contender["error"], 0.004) << name << ' ' << flags;
    }
  }
}

TEST(Sweep, ABaselineThatHangsIsEndedAtTheDeadline) {
  const Outcome run = launch(2, "faulty-bench --sizes 1K --compare -T 2", "MPX_TEST_STALL=1");
  EXPECT_EQ(run.status, 3);
  EXPECT_THAT(run.err, HasSubstr("timed out in one of MPI's or NCCL's own collectives"));
}

TEST(Sweep, AWrongElementFailsTheRun) {
  const Outcome run =
      launch(2, "faulty-bench --sizes 1M --collective allgather --algorithm direct -n 1 -w 0",
             "MPX_TEST_EVERY=1");
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.out, ContainsRegex("# Out of bounds values : [1-9][0-9]* FAILED"));
}

TEST(Check, CoversEveryCollectiveTypeAccumulatorAndAlgorithm) {
#ifdef MPX_SANITIZED
  GTEST_SKIP() << "the whole matrix is too slow under a sanitizer";
#endif
  const json check = results_of(2, "mpx-bench check");
  EXPECT_EQ(check["ok"], true);
  EXPECT_EQ(check["cases"].size(), 3 * (2 * (8 * 8 + 2) + 2 * 10));
  for (const json& row : check["cases"]) {
    EXPECT_GT(row["elements"], 30'000);
    EXPECT_NE(row["mscclpp_ok"], false) << row;
  }
}

TEST(Check, TakesMscclppsFlagsAndRunsOnOddRankCounts) {
  const Outcome run = launch(3,
                             "mpx-bench check --collective allreduce --dtype float8_e4m3fn "
                             "--accum-type fp16 --iters 2 --seed 7");
  EXPECT_EQ(run.status, 0);
  EXPECT_EQ(run.err, "");
  EXPECT_THAT(column(run.out, 4), ElementsAre("shm", "doubling", "direct"));
  EXPECT_THAT(rows_of(run.out).at(0), ElementsAre("allreduce", "e4m3fn", "fp16", "exact", "shm",
                                                  "ok", "0", "0", "0", testing::_, "ok"));
  EXPECT_THAT(run.out, HasSubstr("# PASSED: 3 of 3 cases exact, in 2 passes from seed 7"));
}

TEST(Check, ChecksOnlyTheAlgorithmThatTheEnvironmentForces) {
  for (const std::string algorithm : {"shm", "direct"}) {
    const Outcome run =
        launch(1, "mpx-bench check --collective allgather -d u8", "MPX_ALGORITHM=" + algorithm);
    EXPECT_THAT(column(run.out, 4), ElementsAre(algorithm));
  }
}

TEST(Check, SaysWhatItLeavesOut) {
  EXPECT_THAT(launch(1, "mpx-bench check --collective allreduce -d fp16,int32 --accum fp16").out,
              HasSubstr("# Left out: int32 sums in its own type, not in fp16"));
}

TEST(Check, NamesARankThatHasStopped) {
  const Outcome run =
      launch(3, "faulty-bench check -T 2 -d u8 --algorithm direct", "MPX_TEST_STALL=1");
  EXPECT_EQ(run.status, 3);
  EXPECT_THAT(run.err, ContainsRegex("rank 0: rank 2 on [^ ]+ does not answer"));
}

TEST(Check, RefusesAnAlgorithmThatIsSetOnSomeRanksOnly) {
  const Outcome run = launch(
      1, "mpx-bench check : -n 1 env MPX_ALGORITHM=auto \"" MPX_BIN_DIR "\"/mpx-bench check");
  EXPECT_EQ(run.status, 2);
  EXPECT_THAT(run.err, HasSubstr("MPX_ALGORITHM is set on some ranks only"));
}

TEST(Check, BurnsInForADuration) {
  const json check =
      results_of(2, "mpx-bench check --collective allreduce -d bf16 --accum bf16 --duration 2s");
  EXPECT_GE(check["seconds"], 2);
  EXPECT_EQ(check["ok"], true);
}

TEST(Check, OneBitCorruptedInTransitFailsIt) {
  // The last bit of one bf16 result, on its way from its owner to rank 0.
  const std::string command =
      "faulty-bench check --collective allreduce -d bf16 --accum fp32 --algorithm direct";
  const Outcome run = launch(2, command, "MPX_TEST_SKIP=1");
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.out, ContainsRegex("# FAIL rank 0 on [^ ]+, index [0-9]+: got [-0-9.e]+ "
                                     "\\(0x[0-9A-F]{4}\\), expected [-0-9.e]+ \\(0x"));
  EXPECT_THAT(run.out, HasSubstr("# FAILED: 0 of 1 cases exact"));
  const json row = results_of(2, command, 1, "MPX_TEST_SKIP=1")["cases"][0];
  EXPECT_EQ(row["ok"], false);
  EXPECT_EQ(row["mismatches"], 1);
  EXPECT_GT(row["max_diff"], 0);
  EXPECT_THAT(row["first_failure"].get<std::string>(), HasSubstr("--seed 0"));
}

TEST(Check, ShowsProgressOnATerminal) {
  if (shell("command -v script").status != 0)
    GTEST_SKIP() << "there is no `script` to make a terminal";
  const std::string line = launch_line(2, "mpx-bench check --collective broadcast -d u8");
  EXPECT_THAT(shell("script -qec '" + line + "' /dev/null").out,
              HasSubstr("%  pass 1: broadcast uint8"));
  EXPECT_THAT(shell("script -qec '" + line + " 2>&1 | cat' /dev/null").out,
              Not(HasSubstr("%  pass")));
}

TEST(Usage, HelpIsPrintedOnce) {
  const Outcome run = launch(2, "mpx-bench check --help");
  EXPECT_EQ(run.status, 0);
  EXPECT_EQ(lines_starting(run.out, "Usage:").size(), 1);
  EXPECT_THAT(run.out, HasSubstr("--duration"));
}

TEST(Usage, AskingForAGpuWhereThereIsNoneGetsOneMessage) {
  for (const std::string command : {"", "check", "step"}) {
    const Outcome run =
        launch(2, "mpx-bench " + command + " --device cuda", "CUDA_VISIBLE_DEVICES=");
    EXPECT_EQ(run.status, 2);
    EXPECT_EQ(lines_starting(run.err, "mpx-bench: rank 0: no GPU can be used: ").size(), 1)
        << run.err;
  }
}

TEST(Usage, ABadFlagGetsOneMessageFromOneRank) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--frobnicate", "--frobnicate"},
      {"-d fp64", "--datatype: unknown dtype 'fp64'; use one of: fp32"},
      {"-b 1M -e 1K", "--minbytes 1048576 is more than --maxbytes 1024"},
      {"-e 12Q", "'12Q' is not a size"},
      {"-n 0", "--iters: '0' is not a whole number from 1"},
      {"-g 8", "--ngpus: only 1 is supported"},
      {"-d int32 -o avg", "int32 has no mean"},
      {"--collective broadcast -r 2", "--root: '2' is not a whole number from 0 to 1"},
      {"--sizes 900T", "needs"},
      {"-J /nonexistent/out.json", "cannot write /nonexistent/out.json"},
      {"check --duration soon", "'soon' is not a time"},
      {"-d bf16 check", "put its flags after it"}};
  // Open MPI otherwise waits a second after each failure.
  const std::string promptly = "OMPI_MCA_odls_base_sigkill_timeout=0";
  for (const auto& [flags, message] : cases) {
    const Outcome run = launch(2, "mpx-bench " + flags, promptly);
    EXPECT_EQ(run.status, 2) << flags;
    EXPECT_EQ(run.out, "") << flags;
    EXPECT_THAT(lines_starting(run.err, "mpx-bench"), ElementsAre(HasSubstr(message))) << flags;
  }
  EXPECT_THAT(
      lines_starting(launch(2, "mpx-bench", promptly + " MPX_ALGORITHM=ring").err, "mpx-bench"),
      ElementsAre(HasSubstr("MPX_ALGORITHM: unknown algorithm 'ring'")));
}

}  // namespace
}  // namespace mpx::test
