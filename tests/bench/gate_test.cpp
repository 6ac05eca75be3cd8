// mpx-bench as a gate that nobody watches.
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>

#include "bench/output.hpp"
#include "job/page.hpp"
#include "support/folder.hpp"

namespace mpx::test {
namespace {

using nlohmann::json;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

class Gate : public testing::Test {
 protected:
  static constexpr const char* kCheck = " check --collective allreduce -d u8 --algorithm direct";
  static constexpr const char* kSweep = " --sizes 1K,1M -n 1 -w 0 --algorithm direct";
  // Open MPI otherwise waits a second after each failure.
  static constexpr const char* kPromptly = "OMPI_MCA_odls_base_sigkill_timeout=0 ";

  // The file starts as an earlier pass.
  Outcome run(int ranks, const std::string& command, const std::string& environment = kPromptly) {
    write_file(file, R"({"ok": true})");
    return launch(ranks, command + " -J " + file, environment);
  }
  [[nodiscard]] json results() const { return json::parse(read_file(file)); }

  static std::string own_host() {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    return name.data();
  }

  TemporaryFolder folder;
  std::string file = folder.path() / "run.json";
};

TEST_F(Gate, FailsInTimeIfItsFirstRankNeverComesToMpi) {
  write_file(file, R"({"ok": true})");
  const std::string script = folder.path() / "rank.sh";
  write_file(script,
             R"([ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" != 0 ] || exec sleep 100; exec "$@")");
  const Outcome outcome = shell(MPX_MPIEXEC " -n 2 sh " + script +
                                " \"" MPX_BIN_DIR "\"/mpx-bench" + kCheck + " -T 1 -J " + file);
  EXPECT_EQ(outcome.status, 3);
  EXPECT_THAT(results()["error"].get<std::string>(), HasSubstr("MPI did not start in time"));
}

TEST_F(Gate, LocatePassesThoughARoundOutlastsTheTimeout) {
  const Outcome outcome = run(3,
                              "mpx-bench check --locate --iters 150 -d fp32 --slow-ratio 1000 -T " +
                                  std::to_string(2 * kSlowdown),
                              "MPX_RANKS_PER_HOST=1 ");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(Gate, RefusesToRunAloneWhereTheLauncherStartedMore) {
  for (const std::string sign : {"SLURM_STEP_NUM_TASKS=4", "SLURM_PROCID=1", "WORLD_SIZE=2"}) {
    const Outcome alone = shell(sign + " \"" MPX_BIN_DIR "\"/mpx-bench" + kCheck + " -J " + file);
    EXPECT_EQ(alone.status, 2);
    EXPECT_THAT(alone.err, HasSubstr(sign.substr(0, sign.find('=')) + " is " + sign.back() +
                                     ", but only 1 rank"));
    EXPECT_EQ(results()["ok"], false);
  }
  EXPECT_EQ(run(2, std::string("mpx-bench") + kCheck, "SLURM_STEP_NUM_TASKS=4").status, 0);
}

TEST_F(Gate, FailsUnderEachFloor) {
  for (const std::string command : {kSweep, kCheck, " check --locate -d u8 --slow-ratio 1000"}) {
    const std::string floors =
        "mpx-bench" + command + " --expect-ranks 2 --expect-hosts 1 --min-busbw 1e-6 ";
    EXPECT_EQ(run(2, floors).status, 0);
    EXPECT_EQ(results()["misses"], json::array());
    const Outcome missed = run(2, floors + "--expect-ranks 3 --expect-hosts 2 --min-busbw 1e6");
    EXPECT_EQ(missed.status, 1);
    EXPECT_THAT(missed.out, Not(HasSubstr("PASSED")));
    EXPECT_THAT(lines_starting(missed.out, "# MISSED: "),
                testing::ElementsAre(HasSubstr("ranks is 2, but --expect-ranks asks for 3"),
                                     HasSubstr("hosts is 1, but --expect-hosts asks for 2"),
                                     HasSubstr("--min-busbw asks for 1e+06")));
    // The sweep ends with nccl-tests' two lines instead.
    if (command != kSweep) {
      EXPECT_THAT(lines_starting(missed.out, "# ").back(),
                  ContainsRegex("FAILED: the number of ranks is 2, .*--min-busbw asks for"));
    }
    EXPECT_EQ(results()["ok"], false);
  }
}

TEST_F(Gate, ComparesWithABaseline) {
  const std::string sweep = std::string("mpx-bench") + kSweep;
  ASSERT_EQ(run(2, sweep).status, 0);
  json earlier = results();
  EXPECT_EQ(earlier["busbw"], earlier["results"][1]["in_place"]["busbw"]);
  earlier["busbw"] = 1e-6;
  const std::string baseline = folder.path() / "baseline.json";
  const auto against = [&](const json& changes, int status) {
    json changed = earlier;
    changed.update(changes);
    write_file(baseline, "\xEF\xBB\xBF" + changed.dump() + "\r\n");
    const Outcome outcome = run(2, sweep + " --baseline " + baseline);
    EXPECT_EQ(outcome.status, status) << changes;
    return outcome.out + outcome.err;
  };
  against(json::object(), 0);
  EXPECT_THAT(against({{"busbw", 1000}}, 1), HasSubstr("but the baseline asks for 800"));
  EXPECT_THAT(against({{"ranks", 4}}, 1), HasSubstr("ranks is 2, but the baseline asks for 4"));
  EXPECT_THAT(against({{"hosts", {"a", "b"}}}, 1), HasSubstr("hosts is 1, but"));
  EXPECT_THAT(against({{"busbw_of", "another"}}, 1),
              HasSubstr("the baseline's is that of another"));
  EXPECT_THAT(against({{"ok", false}}, 2), HasSubstr("that run did not pass"));
  EXPECT_THAT(against({{"busbw", "fast"}}, 2), HasSubstr("it is not what -J writes"));
  EXPECT_THAT(run(2, sweep + " --baseline " + file).err, HasSubstr("would overwrite the baseline"));
  EXPECT_EQ(results(), json({{"ok", true}}));
}

TEST_F(Gate, ARefusedRunLeavesNoEarlierPass) {
  for (const std::string flags : {"--sizes 900T", "-n 0", "--frobnicate"}) {
    EXPECT_EQ(run(1, "mpx-bench " + flags).status, 2);
    EXPECT_EQ(results()["ok"], false);
    EXPECT_THAT(results()["error"].get<std::string>(),
                HasSubstr(flags == "--sizes 900T" ? "needs" : flags.substr(1, 1)));
    EXPECT_EQ(folder.files().size(), 1);
  }
}

TEST_F(Gate, NamesARankThatIsStoppedKilledOrSignalled) {
  const std::string in_a_baseline = " --sizes 1K -n 1 -w 0 --compare";
  for (const auto& [command, signal, rank] :
       std::vector<std::tuple<std::string, int, int>>{{kSweep, SIGSTOP, 0},
                                                      {in_a_baseline, SIGSTOP, 1},
                                                      {kCheck, SIGSTOP, 2},
                                                      {kCheck, SIGKILL, 0},
                                                      {in_a_baseline, SIGKILL, 2},
                                                      {kSweep, SIGTERM, 1}}) {
    SCOPED_TRACE(command + ", signal " + std::to_string(signal));
    const Outcome outcome = run(
        3, "faulty-bench" + command + " -T 3",
        "MPX_TEST_SIGNAL=" + std::to_string(signal) + " MPX_TEST_RANKS=" + std::to_string(rank));
    EXPECT_NE(outcome.status, 0);
    EXPECT_EQ(results()["ok"], false);
    EXPECT_EQ(results()["rank"], rank) << results() << outcome.err;
    EXPECT_EQ(results()["host"], own_host());
    EXPECT_EQ(results()["stopped"].size(), signal == SIGTERM ? 0 : 1);
  }
}

TEST_F(Gate, WritesOnlyJsonToStandardOutputWhenAsked) {
  const Outcome outcome = launch(2, std::string("mpx-bench") + kCheck + " -J -");
  EXPECT_EQ(json::parse(outcome.out)["ok"], true);
  EXPECT_THAT(outcome.err, HasSubstr("# PASSED"));
}

TEST_F(Gate, WritesThroughALinkWhetherOrNotItsTargetExists) {
  const std::string link = folder.path() / "latest.json";
  fs::create_symlink(file, link);
  for (const int size : {8, 16}) {
    EXPECT_EQ(launch(1, "mpx-bench -J " + link + " --sizes " + std::to_string(size)).status, 0);
    EXPECT_TRUE(fs::is_symlink(link));
    EXPECT_EQ(results()["results"][0]["size"], size);
  }
}

TEST_F(Gate, TakesTheRestOfNcclTestsFlagsAndPrintsItsHeader) {
  const Outcome outcome =
      run(2, "mpx-bench -b 1M -e 2M -f 2 -n 2 -w 1 -m 3 -z 1 -p 1 -N 2 -C 1 -R 1");
  EXPECT_THAT(
      outcome.out,
      testing::StartsWith("# nThread 1 nGpus 1 minBytes 1048576 maxBytes 2097152 step: 2(factor) "
                          "warmup iters: 1 iters: 2 agg iters: 3 validation: 1 graph: 0\n"));
  EXPECT_THAT(outcome.out, ContainsRegex("\n#  Rank  1 Group  0 Pid [0-9]+ on " + own_host() +
                                         " device 0 \\[none] CPU\n"));
  EXPECT_THAT(outcome.out, ContainsRegex("root +cputime"));
  EXPECT_THAT(column(outcome.out, 0),
              testing::ElementsAre("1048576", "2097152", "1048576", "2097152"));
  EXPECT_THAT(column(outcome.out, 5), testing::Each(testing::Ne("0.00")));
}

TEST_F(Gate, WritesAPageWithTheVerdictThePlotAndTheHosts) {
  const std::string page = folder.path() / "run.html";
  run(3, "faulty-bench check --locate -d fp32 --slow-ratio 1000 --report " + page,
      std::string(kPromptly) + "MPX_RANKS_PER_HOST=1 MPX_TEST_EVERY=1");
  for (const std::string& part :
       std::vector<std::string>{">Failed</h1>", "<li>CORRUPTS DATA: ", "<polyline",
                                "<th>" + own_host() + "#2", "<b>wrong</b>"})
    EXPECT_THAT(read_file(page), HasSubstr(part));
}

TEST(Page, KeepsHostNamesAsText) {
  const std::string name = "<script>&lt;";
  const bench::Json pair = {
      {"test", "host pair"}, {"hosts", {name, "b"}}, {"time_us", 1}, {"mismatches", 0}};
  const std::string page = bench::page_of({{"error", name},
                                           {"stopped", {{{"rank", 1}, {"host", name}}}},
                                           {"tests", bench::Json::array({pair})},
                                           {"waiting_seconds", {{name, 1.0}}}});
  EXPECT_THAT(page, Not(HasSubstr("<script")));
  EXPECT_THAT(page, HasSubstr("<th>&lt;script>&amp;lt;"));
}

}  // namespace
}  // namespace mpx::test
