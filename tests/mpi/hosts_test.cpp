// Hosts made of network namespaces, with real TCP between them.
#include <gmock/gmock.h>

#include <csignal>

#include "bench/output.hpp"
#include "support/folder.hpp"

namespace mpx::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

class Hosts : public testing::Test {
 protected:
  void SetUp() override {
    const std::string why_not = why_no_hosts();
    if (!why_not.empty()) GTEST_SKIP() << why_not;
  }

  // Runs the scenario on 2 hosts of 2 ranks, expects all but `victim` to end well, and returns
  // what they said.
  std::string fail(const std::string& flags, int victim, int signal) {
    const auto attempt = [&] {
      return launch_on_hosts("--ranks-per-host 2 " + flags,
                             "mpi_scenarios fail " + folder.path().string() + " " +
                                 std::to_string(victim) + " " + std::to_string(signal),
                             signal == SIGKILL ? "OMPI_MCA_orte_enable_recovery=1" : "");
    };
    Outcome run = attempt();
    // After a failed write to a socket, Open MPI 4 may never return from MPI_Testall. That affects
    // about one run in twenty, and says nothing about mpx.
    for (int again = 0; again < 4 && run.err.find("writev failed") != std::string::npos; ++again)
      run = attempt();
    std::string all;
    for (int rank = 0; rank < 4; ++rank) {
      const std::string said = read_file(folder.path() / ("rank " + std::to_string(rank)));
      EXPECT_THAT(said, testing::StartsWith("process ")) << run.err;
      // The process must have ended. A zombie has no command line either.
      EXPECT_EQ(read_file("/proc/" + std::to_string(std::stoi(said.substr(8))) + "/cmdline"), "");
      if (rank == victim) continue;
      EXPECT_THAT(said, ContainsRegex(": error [34]: allreduce #[0-9]+: "));
      EXPECT_LT(std::stod(said.substr(said.rfind("seconds ") + 8)), 2 + 1.5) << said;
      EXPECT_THAT(said, HasSubstr("no shared memory: ok"));
      all += said;
    }
    return all;
  }

  TemporaryFolder folder;
};

TEST_F(Hosts, ACutLinkIsAnErrorOnEveryRank) {
  const std::string said = fail("--cut 1:2", -1, 0);
  // A rank may hear that its neighbour timed out before it does so itself.
  EXPECT_THAT(said, HasSubstr("timed out after 2 s"));
  EXPECT_THAT(said, ContainsRegex("waiting for rank [23] on host1"));
  EXPECT_THAT(said, ContainsRegex("waiting for rank [01] on host0"));
}

TEST_F(Hosts, AStoppedRankIsNamed) {
  EXPECT_THAT(fail("", 3, SIGSTOP), HasSubstr("waiting for rank 3 on host1"));
}

TEST_F(Hosts, AKilledRankIsNamed) {
  // An mpirun that leaves survivors alive on other hosts never ends by itself.
  EXPECT_THAT(fail("--limit 10", 3, SIGKILL), HasSubstr("rank 3 on host1 is gone"));
}

TEST_F(Hosts, OverTcpNoDataPassesThroughMpi) {
  // Its MPI spoils every message that is long enough to hold the data.
  const auto sweep = [](const std::string& transport) {
    return launch_on_hosts(
        "--rate none", "faulty-bench --sizes 1M -n 2 -w 0",
        "MPX_TEST_EVERY=1 MPX_COMPRESS=off MPX_SOCKET_IFNAME= MPX_TRANSPORT=" + transport);
  };
  EXPECT_EQ(sweep("mpi").status, 1);
  const Outcome run = sweep("TCP");
  EXPECT_EQ(run.status, 0) << run.out << run.err;
  EXPECT_THAT(sweep("tcp MPX_SOCKET_IFNAME=eth7").err, HasSubstr("no network interface 'eth7'"));
  EXPECT_THAT(sweep("udp").err, HasSubstr("MPX_TRANSPORT: "));
}

TEST_F(Hosts, TheInterfacesCountWhatTheFormulasSay) {
  // 2 placements of 5 calls on 4 MiB. Packed, the sums take 0.546 of 1, and the results 0.707 of
  // a half.
  constexpr double kBytes = 10.0 * (4 << 20);
  for (const auto& [wire, compress, share] :
       {std::tuple{"exact", "off", 1.5}, {"exact", "on", 0.9}, {"int8", "on", 0.516}}) {
    const Outcome run =
        launch_on_hosts("--ranks-per-host 4 --rate none",
                        std::string("mpx-bench --sizes 4M -n 5 -w 0 --gaussian --wire ") + wire,
                        std::string("MPX_COMPRESS=") + compress);
    EXPECT_EQ(run.status, 0) << run.out << run.err;
    EXPECT_THAT(run.out, HasSubstr("ranks: 8  hosts: 2"));
    const std::string label = "host1 sent ";
    const double sent = std::stod(run.err.substr(run.err.rfind(label) + label.size()));
    EXPECT_NEAR(sent / kBytes, share + 0.015, 0.02) << wire;
  }
}

TEST_F(Hosts, LocateNamesACorruptingAndAThrottledHostAmongFour) {
  const std::string rate = std::to_string(200 / kSlowdown) + "mbit";
  const Outcome run = launch_on_hosts("--hosts 4 --rate none --slow 1:" + rate,
                                      "faulty-bench check --locate -d bf16 --slow-ratio 5",
                                      "MPX_TEST_RANKS=2 MPX_TEST_EVERY=1");
  EXPECT_EQ(run.status, 1) << run.err;
  EXPECT_THAT(run.out, testing::EndsWith("#\n# CORRUPTS DATA: host host2\n# SLOW: host host1\n"));
}

TEST(HostsScript, RefusesBadArguments) {
  for (const char* flags : {"--hosts 0", "--rate fast", "--slow 2:1gbit", "--cut 1", "--nodes 2"}) {
    const Outcome run = launch_on_hosts(flags, "mpx-bench");
    EXPECT_EQ(run.status, 2) << flags;
    EXPECT_THAT(run.err, testing::StartsWith("hosts.sh: "));
  }
}

}  // namespace
}  // namespace mpx::test
