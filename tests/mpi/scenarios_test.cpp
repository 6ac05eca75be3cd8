#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "support/launch.hpp"

namespace mpx::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

TEST(MpiLifetime, MisuseIsAnErrorAndDestructionAfterFinalizeIsSafe) {
  const Outcome run = launch(2, "mpi_scenarios lifetime");
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.out, HasSubstr("before init: error 1: from_mpi: MPI is not running"));
  EXPECT_THAT(run.out,
              HasSubstr("other thread: error 1: from_mpi: only the thread that started MPI"));
  EXPECT_THAT(run.out,
              HasSubstr("call after finalize: error 4: barrier #1: MPI has been finalized"));
  EXPECT_THAT(run.out, HasSubstr("after finalize: error 1: from_mpi: MPI has been finalized"));
}

TEST(MpiSetUp, NamesTheRankThatNeverCame) {
  const Outcome run = launch(4, "mpi_scenarios late");
  EXPECT_THAT(
      run.out,
      HasSubstr("rank 3: error 3: from_mpi: rank 3 timed out after 2 s waiting for rank 2 ("));
  EXPECT_EQ(lines_starting(run.out, "rank ").size(), 3) << run.out;
}

TEST(MpiErrors, GiveTheCauseAndThePeer) {
  EXPECT_THAT(launch(2, "mpi_scenarios truncated").out,
              ContainsRegex("rank 0: error 4: barrier #1: receiving from rank 1: .*[Tt]runcated"));
}

class StoppedRank : public testing::TestWithParam<std::string> {
 protected:
  static void expect_survivors(const Outcome& run, const std::string& cause) {
    EXPECT_THAT(run.out, ContainsRegex("error 3: allreduce #[0-9]+: " + cause));
    for (const std::string rank : {"rank 0", "rank 2"}) {
      EXPECT_THAT(run.out, HasSubstr(rank + ": error 3: allreduce #"));
      EXPECT_THAT(run.out, HasSubstr(rank + " buffer: ok"));
      EXPECT_THAT(run.out, HasSubstr(rank + " next: error 5: "));
    }
  }
};
INSTANTIATE_TEST_SUITE_P(By, StoppedRank, testing::Values("shm", "direct"),
                         [](const auto& instance) { return instance.param; });

TEST_P(StoppedRank, ThatSleepsPastTheDeadlineIsNamed) {
  const Outcome run = launch(3, "mpi_scenarios asleep", "MPX_ALGORITHM=" + GetParam());
  expect_survivors(run, "rank [02] timed out after 2 s waiting for ranks? (0-)?1");
  EXPECT_THAT(run.out, HasSubstr("rank 1 next: error 5: "));
  EXPECT_EQ(lines_starting(run.out, "destroyed").size(), 3);
  EXPECT_EQ(run.status, 0) << run.err;
}

TEST_P(StoppedRank, ThatIsKilledIsNamed) {
  if (shell("\"" MPX_MPIEXEC "\" --version").out.find("OpenRTE") == std::string::npos) {
    GTEST_SKIP() << "only Open MPI 4's launcher is known to leave the survivors alive";
  }
  const Outcome run = launch(3, "mpi_scenarios killed",
                             "OMPI_MCA_orte_enable_recovery=1 MPX_ALGORITHM=" + GetParam());
  expect_survivors(run, "rank 1 on [^ ]+ is gone");
  EXPECT_EQ(lines_starting(run.out, "destroyed").size(), 2);
}

}  // namespace
}  // namespace mpx::test
