// Whatever happens during a save, the directory holds one whole checkpoint.
#include <atomic>
#include <mutex>

#include "support/disk_hook.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

class Saving : public testing::Test {
 protected:
  // Runs `body` on each rank, with an optimizer that has taken `steps` steps.
  static void after(int steps, const World& world,
                    const std::function<void(const Communicator&, ShardedAdamW&)>& body) {
    world.run([&](const Communicator& comm) {
      Net net({2000, 50});
      ShardedAdamW adam(comm, net.parameters());
      train(comm, net, adam, 0, steps);
      body(comm, adam);
    });
  }

  void save(int steps) {
    after(steps, {4}, [&](const Communicator& /*comm*/, ShardedAdamW& adam) {
      save_checkpoint(folder.path(), adam);
    });
  }

  // Loads, checks every bit, and returns the number of steps that were saved.
  int saved_steps() {
    int steps = 0;
    std::vector<std::uint64_t> loaded;
    after(0, {1}, [&](const Communicator& /*comm*/, ShardedAdamW& adam) {
      load_checkpoint(folder.path(), adam);
      steps = static_cast<int>(adam.step_count(0));
      loaded = fingerprint(adam);
    });
    after(steps, {1}, [&](const Communicator& /*comm*/, ShardedAdamW& adam) {
      EXPECT_EQ(loaded, fingerprint(adam));
    });
    return steps;
  }

  TemporaryFolder folder;
};

TEST_F(Saving, WhenTheDiskFillsAtAnyPointAllRanksHearAndACheckpointIsWhole) {
  for (const int victim : {0, 3}) {
    std::set<int> outcomes;
    for (int point = 0, calls = 1; calls >= point; ++point) {
      save(1);
      const std::set<fs::path> before = folder.files();
      std::atomic<int> failures = 0;
      bool renaming = false;
      calls = 0;
      after(2, {4}, [&](const Communicator& comm, ShardedAdamW& adam) {
        disk_hook() = [&](const std::string& call, const std::string& /*file*/) {
          if (comm.rank() != victim || call == "read" || call == "remove") return 0;
          renaming = renaming || call == "rename";
          return calls++ >= point ? ENOSPC : 0;
        };
        try {
          save_checkpoint(folder.path(), adam);
        } catch (const Error& error) {
          ++failures;
          EXPECT_EQ(error.code(), ErrorCode::file);
          EXPECT_THAT(error.what(), HasSubstr("No space left on device"));
        }
        disk_hook() = {};
        EXPECT_TRUE(adam.step().applied());
      });
      EXPECT_EQ(failures, calls > point ? 4 : 0);
      outcomes.insert(saved_steps());
      if (failures != 0 && !renaming) {
        EXPECT_EQ(folder.files(), before) << "a failed save gives its space back";
      }
    }
    EXPECT_THAT(outcomes, testing::ElementsAre(1, 2));
  }
}

TEST_F(Saving, WhenARankDiesAtAnyPointTheSurvivorsLeaveACheckpointWhole) {
  for (const int victim : {0, 1}) {
    std::set<int> outcomes;
    for (int point = 0, calls = 1; calls >= point; ++point) {
      save(1);
      EXPECT_EQ(folder.files().size(), 5) << "a save removes what abandoned ones left";
      calls = 0;
      std::atomic<bool> timed_out = false;
      World{2}.run_unconnected([&](int rank, const detail::Parts& parts) {
        try {
          const Communicator comm =
              detail::assemble(parts, {.timeout = std::chrono::milliseconds(250)});
          Net net({2000, 50});
          ShardedAdamW adam(comm, net.parameters());
          train(comm, net, adam, 0, 2);
          // The victim stands still until the other has given up, and touches no file afterwards.
          disk_hook() = [&](auto&&...) {
            if (rank != victim || calls++ < point) return 0;
            timed_out.wait(false);
            return EIO;
          };
          save_checkpoint(folder.path(), adam);
        } catch (const Error& error) {
          EXPECT_TRUE(timed_out || error.code() == ErrorCode::timeout) << error.what();
          timed_out = true;
          timed_out.notify_all();
        }
        disk_hook() = {};
      });
      // On a busy machine the deadline may pass before the point is reached. Then it is tried
      // again.
      if (timed_out && calls <= point) calls = point--;
      outcomes.insert(saved_steps());
    }
    EXPECT_THAT(outcomes, testing::ElementsAre(1, 2));
  }
}

TEST_F(Saving, UnderAWiderScalerCommitsInAllGroupsOrInNone) {
  const TemporaryFolder second;
  World{4}.run_in_groups(2, [&](const Communicator& all, const Communicator& group) {
    const fs::path& path = all.rank() < 2 ? folder.path() : second.path();
    Net net({500});
    ShardedAdamW adam(group, net.parameters());
    LossScaler scaler(all);
    const auto save_failing = [&](const std::string& failing, const std::string& suffix) {
      adam.step(scaler);
      disk_hook() = [&](const std::string& call, const std::string& file) {
        return all.rank() == 2 && call == failing && file.ends_with(suffix) ? EIO : 0;
      };
      EXPECT_THAT(error_of(ErrorCode::file, [&] { save_checkpoint(path, adam, scaler); }),
                  HasSubstr("rank 2: cannot"));
      disk_hook() = {};
    };
    save_checkpoint(path, adam, scaler);
    EXPECT_THAT(error_of(ErrorCode::file, [&] { save_checkpoint(folder.path(), adam, scaler); }),
                HasSubstr("a directory of its own"));
    for (const char* suffix : {".safetensors", ".manifest"}) {
      save_failing("write", suffix);
      load_checkpoint(path, adam, scaler);
      EXPECT_EQ(adam.step_count(0), 0);
    }

    // Between the groups' renames, the draft that is left completes the save.
    save_failing("rename", "");
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { load_checkpoint(path, adam, scaler); }),
                HasSubstr("of the scaler saved in"));
    for (const fs::path& file : all.rank() == 2 ? second.files() : std::set<fs::path>()) {
      if (file.extension() == ".manifest") fs::rename(file, second.manifest());
    }
    load_checkpoint(path, adam, scaler);
    EXPECT_EQ(adam.step_count(0), 1);
  });
}

TEST_F(Saving, SyncsEverythingBeforeTheCommitAndRemovesNothingUntilThatIsDurable) {
  save(1);
  std::mutex mutex;
  std::set<std::string> unsynced;
  std::vector<std::string> events;
  const std::string directory = folder.path().filename();
  after(2, {4}, [&](const Communicator& /*comm*/, ShardedAdamW& adam) {
    disk_hook() = [&](const std::string& call, const std::string& file) {
      const std::scoped_lock lock(mutex);
      if (call == "rename" || call == "remove") {
        EXPECT_THAT(unsynced, testing::IsEmpty()) << call;
        events.push_back(call);
      }
      if (call == "create" || call == "write") unsynced.insert(file);
      if (call == "create" || call == "rename") unsynced.insert(directory);
      if (call == "sync") unsynced.erase(file);
      return 0;
    };
    save_checkpoint(folder.path(), adam);
    disk_hook() = {};
  });
  EXPECT_THAT(events, testing::ElementsAre("rename", "remove", "remove", "remove", "remove"));
}

TEST_F(Saving, NeverRemovesOrReplacesAFileThatMpxDidNotWrite) {
  save(1);
  const std::set<fs::path> foreign = {
      folder.path() / "notes.txt", folder.path() / "model.safetensors",
      folder.shard(0).string() + ".bak",
      folder.path() / "mpx-0123456789abcdef01234567-0-of-4.safetensors"};
  for (const fs::path& path : foreign) write_file(path, "mine");
  save(2);
  for (const fs::path& path : foreign) EXPECT_EQ(read_file(path), "mine");
  EXPECT_EQ(folder.files().size(), 9);

  write_file(folder.manifest(), "{\"format\": \"mpx-che");
  save(3);
  EXPECT_EQ(saved_steps(), 3) << "its own manifest is replaced, even if damaged";
  for (const std::string text : {R"({"name": "an app"})", "plain text"}) {
    const TemporaryFolder other;
    write_file(other.manifest(), text);
    after(0, {2}, [&](const Communicator& /*comm*/, ShardedAdamW& adam) {
      EXPECT_THAT(error_of(ErrorCode::file, [&] { save_checkpoint(other.path(), adam); }),
                  HasSubstr("is not mpx's"));
    });
    EXPECT_EQ(read_file(other.manifest()), text);
    EXPECT_EQ(other.files().size(), 1);
  }
}

TEST_F(Saving, RefusesADirectoryThatIsUnsharedOrImpossible) {
  save(1);
  const TemporaryFolder local;
  after(2, {2}, [&](const Communicator& comm, ShardedAdamW& adam) {
    const auto refusal = [&](const fs::path& path) {
      return error_of(ErrorCode::file, [&] { save_checkpoint(path, adam); });
    };
    EXPECT_THAT(refusal(comm.rank() == 0 ? folder.path() : local.path()),
                HasSubstr("all ranks must see the same directory"));
    comm.barrier();
    EXPECT_THAT(local.files(), testing::IsEmpty());
    EXPECT_THAT(refusal(folder.manifest() / "inside"), HasSubstr("Not a directory"));
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { save_checkpoint("", adam); }),
                HasSubstr("name is empty"));
  });
  EXPECT_EQ(saved_steps(), 1);
}

}  // namespace
}  // namespace mpx::test
