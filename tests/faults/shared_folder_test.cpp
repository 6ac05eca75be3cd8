// Several jobs, and several clients of a shared file system, at one directory.
#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "faults/scenarios.hpp"
#include "support/disk_hook.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

// Returns false if a later save has overtaken it.
bool try_to_save(const fs::path& directory, int step) {
  try {
    save_step(directory, step);
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), HasSubstr("began later"));
    return false;
  }
  return true;
}

// Runs jobs one at a time. At each call to the file system, another may be given the turn.
void interleave(const std::vector<std::function<void()>>& jobs, unsigned seed,
                const std::function<void()>& between) {
  std::mutex mutex;
  std::condition_variable passed;
  std::mt19937 random(seed);
  std::vector<std::size_t> running(jobs.size());
  std::iota(running.begin(), running.end(), 0);
  std::size_t turn = seed % jobs.size();
  const auto pass = [&] {
    if (!running.empty()) turn = running[random() % running.size()];
    passed.notify_all();
  };
  std::vector<std::jthread> threads;
  threads.reserve(jobs.size());
  for (std::size_t job = 0; job < jobs.size(); ++job) {
    threads.emplace_back([&, job] {
      std::unique_lock lock(mutex);
      passed.wait(lock, [&] { return turn == job; });
      disk_hook() = [&](const std::string& call, const std::string& /*file*/) {
        if (call == "remove" || call == "rename") std::jthread{between};
        if (random() % (2 + seed % 8) == 0) pass();
        passed.wait(lock, [&] { return turn == job; });
        return 0;
      };
      EXPECT_NO_THROW(jobs[job]());
      disk_hook() = {};
      std::erase(running, job);
      pass();
    });
  }
}

TEST(TwoJobs, InAnyOrderOfTheirCallsAWholeCheckpointLoads) {
  std::set<int> successes;
  for (unsigned seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const TemporaryFolder folder("/dev/shm");
    save_step(folder.path(), 1);
    const auto load = [&] { EXPECT_NO_THROW(load_step(folder.path())); };
    int saved = 0;
    interleave({[&] { saved += try_to_save(folder.path(), 2) ? 1 : 0; },
                [&] { saved += try_to_save(folder.path(), 3) ? 1 : 0; }, load},
               seed, load);
    EXPECT_GT(load_step(folder.path()), 1);
    successes.insert(saved);
    save_step(folder.path(), 4);
    EXPECT_EQ(folder.files().size(), 2) << "the next save removes all that was left";
  }
  EXPECT_THAT(successes, testing::ElementsAre(1, 2));
}

// A mount of a folder that shares no lock with another, and remembers names that it did not find.
class Client {
 public:
  explicit Client(const fs::path& server)
      : mounted_(run("bindfs --no-allow-other -o negative_timeout=30 " + server.string())) {}
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() {
    if (mounted_) run("fusermount -u -z");
  }

  [[nodiscard]] bool mounted() const { return mounted_; }
  [[nodiscard]] fs::path directory() const { return point_.path() / "run" / "latest"; }

 private:
  bool run(const std::string& command) {
    // NOLINTNEXTLINE(bugprone-command-processor): the paths are the test's own.
    return std::system((command + " " + point_.path().string()).c_str()) == 0;
  }

  TemporaryFolder point_;
  bool mounted_;
};

class Clients : public testing::Test {
 protected:
  void SetUp() override {
    if (!clients[0].mounted()) GTEST_SKIP() << "this user cannot mount with bindfs";
  }

  TemporaryFolder server{"/dev/shm"};
  std::array<Client, 3> clients = {Client(server.path()), Client(server.path()),
                                   Client(server.path())};
};

TEST_F(Clients, TwoSaveAtOnceWhileAThirdLoads) {
  save_step(clients[0].directory(), 1);
  std::atomic<int> saving = 2;
  std::atomic<int> saved = 0;
  const auto saver = [&](int client) {
    for (int round = 0; round < 60; ++round) {
      EXPECT_NO_THROW(saved += try_to_save(clients[client].directory(), 1 + round % 7 + client));
    }
    --saving;
  };
  const std::jthread first(saver, 0);
  const std::jthread second(saver, 1);
  std::set<int> steps;
  while (saving > 0) {
    try {
      steps.insert(load_step(clients[2].directory()));
    } catch (const Error& error) {
      ADD_FAILURE() << error.what();
    }
  }
  EXPECT_GT(steps.size(), 1);
  EXPECT_GT(saved, 0);
  for (const Client& client : clients) EXPECT_NO_THROW(load_step(client.directory()));
}

TEST_F(Clients, ThatHaveLookedForTheDirectoryBeforeItWasMadeSaveAndLoad) {
  for (const Client& client : clients) EXPECT_FALSE(fs::exists(client.directory()));
  World{2}.run([&](const Communicator& comm) {
    Net net({500});
    ShardedAdamW adam(comm, net.parameters());
    const fs::path own = clients[comm.rank()].directory();
    EXPECT_FALSE(inspect_checkpoint(own, comm));
    save_checkpoint(own, adam);
    EXPECT_EQ(load_checkpoint(clients[2].directory(), adam).ranks, 2);
  });
}

TEST_F(Clients, OneThatHasFoundALinkDanglingFindsItsTarget) {
  const auto link_of = [&](int client) {
    return clients[client].directory().replace_filename("link");
  };
  fs::create_directories(link_of(0).parent_path());
  fs::create_directory_symlink(clients[0].directory().filename(), link_of(0));
  EXPECT_FALSE(fs::exists(link_of(1)));
  save_step(clients[0].directory(), 3);
  EXPECT_EQ(load_step(link_of(1)), 3);
}

TEST_F(Clients, OneThatHasFoundNoManifestFindsTheFirst) {
  fs::create_directories(clients[0].directory());
  EXPECT_FALSE(fs::exists(clients[1].directory() / "manifest.json"));
  save_step(clients[0].directory(), 3);
  EXPECT_EQ(load_step(clients[1].directory()), 3);
}

TEST(FileSystems, ThatCannotSyncADirectoryTakeASave) {
  for (const int error : {EINVAL, ENOTSUP, ENOSYS, EBADF}) {
    const TemporaryFolder folder;
    disk_hook() = [&](const std::string& call, const std::string& file) {
      return call == "sync" && file.find('.') == std::string::npos ? error : 0;
    };
    EXPECT_NO_THROW(save_step(folder.path() / "new", 2)) << error;
    disk_hook() = {};
    EXPECT_EQ(load_step(folder.path() / "new"), 2);
  }
}

TEST(FileSystems, ARenameThatWasSentTwiceIsACommit) {
  const TemporaryFolder folder;
  save_step(folder.path(), 1);
  bool resent = false;
  disk_hook() = [&](const std::string& call, const std::string& /*file*/) {
    if (call != "rename" || std::exchange(resent, true)) return 0;
    for (const fs::path& file : folder.files()) {
      if (file.extension() == ".manifest") fs::rename(file, folder.manifest());
    }
    return 0;
  };
  EXPECT_NO_THROW(save_step(folder.path(), 2));
  disk_hook() = {};
  EXPECT_EQ(load_step(folder.path()), 2);
  EXPECT_EQ(folder.files().size(), 2);
}

TEST(FileSystems, AParentThatCannotBeListedTakesASave) {
  const TemporaryFolder folder;
  fs::permissions(folder.path(), static_cast<fs::perms>(0333));
  const auto save_as_a_user = [&] {
    constexpr uid_t kNobody = 65534;
    if (getuid() == 0 && setuid(kNobody) != 0) _exit(2);
    save_step(folder.path() / "new", 2);
    _exit(load_step(folder.path() / "new") == 2 ? 0 : 1);
  };
  EXPECT_EXIT(save_as_a_user(), testing::ExitedWithCode(0), "");
  fs::permissions(folder.path(), fs::perms::owner_all);
}

}  // namespace
}  // namespace mpx::test
