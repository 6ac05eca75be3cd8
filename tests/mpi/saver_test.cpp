// Saves by real processes that are killed, and on a disk that is really full.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdio>

#include "support/folder.hpp"
#include "support/launch.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

TEST(Saver, LeavesAWholeCheckpointWhereverARankIsKilled) {
  const TemporaryFolder folder;
  const auto run = [&](int ranks, const std::string& kill) {
    return launch(ranks, "saver " + folder.path().string() + " " + kill,
                  "OMPI_MCA_odls_base_sigkill_timeout=0");
  };
  int kills = 0;
  std::set<int> gains;
  for (const int victim : {0, 1}) {
    for (int point = 0;; ++point) {
      const Outcome killed = run(2, std::to_string(victim) + " " + std::to_string(point));
      if (killed.status == 0) break;
      ++kills;
      const Outcome next = run(1, "");
      ASSERT_THAT(next.out, testing::MatchesRegex("whole [0-9]+\nsaved\n"))
          << "rank " << victim << ", point " << point << next.err;
      ASSERT_THAT(killed.out, testing::MatchesRegex("whole [0-9]+\n")) << killed.err;
      gains.insert(std::stoi(next.out.substr(6)) - std::stoi(killed.out.substr(6)));
      EXPECT_EQ(folder.files().size(), 2);
    }
  }
  std::printf("%d kills\n", kills);
  EXPECT_GT(kills, 20);
  EXPECT_THAT(gains, testing::ElementsAre(0, 1));
}

TEST(Saver, KeepsTheOldCheckpointWhenTheDiskIsFull) {
  const TemporaryFolder folder;
  // There is room for one checkpoint and a half, in a mount namespace of the test's own.
  const std::string mount =
      "unshare --mount --map-root-user sh -c 'mount -t tmpfs -o size=200k none " +
      folder.path().string();
  if (shell(mount + "'").status != 0) GTEST_SKIP() << "this user may not mount a small file system";
  const std::string save = " && " + launch_line(2, "saver " + folder.path().string());
  const Outcome run =
      shell(mount + save + save + save + " && ls " + folder.path().string() + " | wc -l'");
  EXPECT_THAT(
      lines_starting(run.out, ""),
      testing::ElementsAre("whole 0", "saved", "whole 1", HasSubstr("No space left on device"),
                           "whole 1", HasSubstr("No space left on device"), "3"))
      << run.err;
}

}  // namespace
}  // namespace mpx::test
