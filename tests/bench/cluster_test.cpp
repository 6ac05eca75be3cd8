// What mpx-bench has for clusters, on one machine that poses as several hosts.
#include <gmock/gmock.h>

#include <csignal>

#include "bench/output.hpp"

namespace mpx::test {
namespace {

using nlohmann::json;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(SweepOfWires, GivesEachItsBytesAndItsError) {
  const json results =
      results_of(4, "mpx-bench --sizes 1M -n 1 -w 0 --wire exact,bf16,int8 --compare", 0,
                 "MPX_RANKS_PER_HOST=2")["results"];
  ASSERT_EQ(results.size(), 3);
  const std::array<std::array<double, 2>, 3> expected = {
      {{1.5, 0.0017}, {1, 0.0022}, {0.516, 0.0085}}};
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const auto [bytes, error] = expected[i];
    EXPECT_NEAR(results[i]["in_place"]["bytes_leaving_a_host"].get<double>() / (1 << 20), bytes,
                0.01);
    EXPECT_NEAR(results[i]["compare"]["mpx"]["error"], error, error / 4);
  }
  EXPECT_EQ(results[2]["wire"], "int8");
}

TEST(CheckOfWires, PassesOnUnevenHostsAndLeavesOutWhatDoesNotExist) {
  const Outcome run = launch(
      3, "mpx-bench check -d fp16,int32 --accum fp32 --wire mxfp8,fp16 --algorithm two_level",
      "MPX_RANKS_PER_HOST=2");
  EXPECT_EQ(run.status, 0) << run.out << run.err;
  EXPECT_THAT(run.out, HasSubstr("# PASSED: 6 of 6 cases exact or within the wire's bound"));
  EXPECT_THAT(run.out, HasSubstr("# Left out: broadcast needs the exact wire"));
  EXPECT_THAT(run.out, HasSubstr("# Left out: int32 needs the exact wire"));
}

TEST(CheckOfWires, CatchesABitThatFlipsInTransit) {
  const Outcome run = launch(2,
                             "faulty-bench check --collective allreduce -d fp32 --accum fp32 "
                             "--wire fp8 --algorithm direct",
                             "MPX_TEST_EVERY=1");
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.out, ContainsRegex("# FAIL rank . on .*wire fp8"));
}

TEST(CheckOfMpi, PassesASoundAllreduceAndFailsASpoiltOne) {
  const Outcome sound = launch(3, "mpx-bench check --impl mpi -d fp32,fp16,bf16,int32");
  EXPECT_EQ(sound.status, 0) << sound.out << sound.err;
  EXPECT_THAT(column(sound.out, 1), ElementsAre("fp32", "fp16", "int32"));
  EXPECT_THAT(sound.out, HasSubstr("# Left out: mscclpp has no tolerance for bf16"));
  EXPECT_THAT(sound.out, HasSubstr("3 of 3 cases within mscclpp's tolerances"));
  // The element is in rank 0's share, and wrong on rank 2 alone.
  const Outcome spoilt =
      launch(3, "faulty-bench check --impl mpi -d fp32", "MPX_TEST_SUM=1 MPX_TEST_SKIP=1000000");
  EXPECT_EQ(spoilt.status, 1);
  EXPECT_THAT(spoilt.out, ContainsRegex("# FAIL rank 2 on .*index 1250: .*--impl mpi"));
}

// The machine may be busy, so only a wide margin counts as slow.
json findings_of(int ranks, const std::string& environment, int status = 1,
                 const std::string& flags = "") {
  return results_of(ranks, "faulty-bench check --locate -d fp32 --slow-ratio 10 " + flags, status,
                    environment)["findings"];
}

TEST(Locate, FindsNothingInASoundCluster) {
  EXPECT_EQ(findings_of(3, "MPX_RANKS_PER_HOST=1 MPX_TEST_RANKS=-1", 0).size(), 0);
}

TEST(Locate, NamesACorruptingAndASlowHostAmongFour) {
  const json findings =
      findings_of(4, "MPX_RANKS_PER_HOST=1 MPX_TEST_EVERY=1 MPX_TEST_RANKS=0 MPX_TEST_SLOW=3");
  ASSERT_EQ(findings.size(), 2) << findings;
  EXPECT_EQ(findings[0]["fault"], "corrupts");
  EXPECT_THAT(findings[0]["hosts"].get<Row>(), ElementsAre(testing::EndsWith("#0")));
  EXPECT_EQ(findings[1]["fault"], "slow");
  EXPECT_THAT(findings[1]["hosts"].get<Row>(), ElementsAre(testing::EndsWith("#3")));
}

TEST(Locate, NarrowsAHostDownToTheRankWhoseMessagesAreWrong) {
  const json between = findings_of(6, "MPX_RANKS_PER_HOST=2 MPX_TEST_EVERY=1 MPX_TEST_RANKS=3");
  ASSERT_EQ(between.size(), 1) << between;
  EXPECT_EQ(between[0]["ranks"], json({3}));
  const json within = findings_of(4, "MPX_TEST_EVERY=1 MPX_TEST_RANKS=1", 1, "--algorithm direct");
  ASSERT_EQ(within.size(), 1) << within;
  EXPECT_EQ(within[0]["ranks"], json({1}));
}

TEST(Locate, JudgesMpisOwnAllreduceToo) {
  const json findings = findings_of(3, "MPX_TEST_SUM=1 MPX_TEST_SKIP=1000000", 1, "--impl mpi");
  ASSERT_EQ(findings.size(), 1) << findings;
  EXPECT_EQ(findings[0]["ranks"], json({2}));
}

TEST(Locate, NamesAStoppedRankAndGoesOnWithoutIt) {
  for (const auto& [rank, how] : {std::pair{2, std::string("MPX_TEST_STALL=1")},
                                  {0, "MPX_TEST_SIGNAL=" + std::to_string(SIGSTOP)}}) {
    const json run =
        results_of(4, "faulty-bench check --locate -d fp32 -T 3 --slow-ratio 100", 1,
                   "MPX_RANKS_PER_HOST=1 MPX_TEST_RANKS=" + std::to_string(rank) + " " + how);
    ASSERT_EQ(run["findings"].size(), 1) << run;
    EXPECT_EQ(run["findings"][0]["fault"], "stopped");
    EXPECT_EQ(run["findings"][0]["ranks"], json({rank}));
    // Each of the other three alone, and their three pairs.
    EXPECT_EQ(run["tests"].size(), 6);
    for (const json& test : run["tests"])
      EXPECT_THAT(test["ranks"], testing::Each(testing::Ne(rank)));
  }
}

TEST(Locate, NamesBothOfTwoHosts) {
  const json findings = findings_of(2, "MPX_RANKS_PER_HOST=1 MPX_TEST_EVERY=1");
  ASSERT_EQ(findings.size(), 1) << findings;
  EXPECT_EQ(findings[0]["hosts"].size(), 2);
}

TEST(ClusterFlags, AMistakeIsNamed) {
  for (const auto& [flags, message] :
       {std::pair{"--wire int4", "--wire: unknown wire 'int4'; use one of: exact, bf16"},
        {"--wire fp8 -o max", "max needs the exact wire"},
        {"check --impl gloo", "use one of: mpx, mpi, nccl"},
        {"check --impl mpi --wire fp8", "on the exact wire"},
        {"check --slow-ratio 3", "--slow-ratio needs --locate"},
        {"check --locate --algorithm all", "--locate takes one algorithm"}}) {
    const Outcome run = shell(std::string("\"" MPX_BIN_DIR "\"/mpx-bench ") + flags);
    EXPECT_EQ(run.status, 2) << flags;
    EXPECT_THAT(run.err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace mpx::test
