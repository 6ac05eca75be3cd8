// The limits that an operating system sets, and files that would reach them.
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>

#include "faults/scenarios.hpp"
#include "optim/safetensors.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

class Limit {
 public:
  Limit(int resource, rlim_t bytes) : resource_(resource) {
    getrlimit(resource, &before_);
    const rlimit lower{bytes, before_.rlim_max};
    setrlimit(resource, &lower);
  }
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;
  ~Limit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

rlim_t address_space() { return std::stoul(read_file("/proc/self/statm")) * getpagesize(); }

TEST(FileSize, UnderAShardsIsAnErrorThatLeavesTheOldCheckpoint) {
  const TemporaryFolder folder;
  save_step(folder.path(), 1);
  // Under the shard's size, and under the manifest's.
  for (const rlim_t bytes : {4000, 0}) {
    std::string message;
    {
      const Limit limit(RLIMIT_FSIZE, bytes);
      message = error_of(ErrorCode::file, [&] { save_step(folder.path(), 2); });
    }
    EXPECT_THAT(message, HasSubstr("ulimit -f"));
    EXPECT_EQ(load_step(folder.path()), 1);
    EXPECT_EQ(folder.files().size(), 2);
  }
}

class AddressSpace : public testing::Test {
 protected:
  void SetUp() override {
#ifdef MPX_SANITIZED
    GTEST_SKIP() << "a sanitizer maps terabytes";
#endif
    // Otherwise each thread has 64 MiB set aside, which the limit has counted already.
    mallopt(M_ARENA_MAX, 1);
  }

  TemporaryFolder folder;
};

TEST_F(AddressSpace, ThatIsShortFailsASaveOrALoadOnAllRanksOrOnNone) {
  std::set<bool> outcomes;
  for (const int spare_mib : {1, 30, 1000}) {
    for (const bool saving : {true, false}) {
      std::atomic<int> errors = 0;
      std::optional<Limit> limit;
      World{2}.run([&](const Communicator& comm) {
        Net net(std::vector<std::size_t>(20'000, 1));
        ShardedAdamW adam(comm, net.parameters());
        if (!inspect_checkpoint(folder.path(), comm)) save_checkpoint(folder.path(), adam);
        comm.barrier();
        if (comm.rank() == 0) {
          malloc_trim(0);
          limit.emplace(RLIMIT_AS, address_space() + (spare_mib << 20));
        }
        comm.barrier();
        try {
          saving ? save_checkpoint(folder.path(), adam)
                 : void(load_checkpoint(folder.path(), adam));
        } catch (const Error& error) {
          errors += error.code() == ErrorCode::system ? 1 : 100;
        }
      });
      limit.reset();
      EXPECT_THAT(errors.load(), testing::AnyOf(0, 2)) << spare_mib;
      outcomes.insert(errors == 0);
    }
  }
  EXPECT_EQ(outcomes.size(), 2);
}

TEST_F(AddressSpace, OfAFewTimesAFilesSizeIsEnoughToRefuseIt) {
  constexpr std::size_t kBytes = 30'000'000;
  for (const std::string item : {"{},", "0,", "{},      ", R"({"a":[]},     )"}) {
    std::string text = R"({"format":"mpx-checkpoint","version":1,"checksum":"","parameters":[)";
    while (text.size() < kBytes) text += item;
    text += "0]}";
    write_file(folder.manifest(), text);
    const Limit limit(RLIMIT_AS, address_space() + 10 * kBytes);
    error_of(ErrorCode::format, [&] { load_step(folder.path()); });
    error_of(ErrorCode::format, [&] { detail::read_header(text, 0); });
  }
}

}  // namespace
}  // namespace mpx::test
