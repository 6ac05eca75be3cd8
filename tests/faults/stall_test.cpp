// What a job says of a stall or a mismatch: while it lasts, and in its dumps.
#include <atomic>
#include <fstream>
#include <latch>
#include <mutex>
#include <thread>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/forwarding.hpp"
#include "support/variable.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::Not;

template <class Done>
bool eventually(const Done& done) {
  for (int tries = 0; tries < 12'000 && !done(); ++tries) std::this_thread::sleep_for(5ms);
  return done();
}

// The reports of calls after the first.
class Reports {
 public:
  Reports() {
    set_long_wait_handler([this](const LongWait& wait) {
      const std::lock_guard lock(mutex_);
      if (wait.call != "set-up" && !wait.call.ends_with("#1")) all_.push_back(wait);
    });
  }
  ~Reports() { set_long_wait_handler({}); }

  std::vector<LongWait> of(int rank) {
    const std::lock_guard lock(mutex_);
    std::vector<LongWait> found = all_;
    std::erase_if(found, [&](const LongWait& wait) { return wait.rank != rank; });
    return found;
  }

 private:
  std::mutex mutex_;
  std::vector<LongWait> all_;
};

// The waits of a World's transport cannot be taken up again, and so are not reported.
void run_over_tcp(int ranks, int ranks_per_host, const CommOptions& given,
                  const std::function<void(const Communicator&)>& body) {
  std::vector<TcpEndpoint> endpoints;
  std::vector<std::string> addresses;
  addresses.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    addresses.push_back(endpoints.emplace_back("lo").address());
  CommOptions options = given;
  options.ranks_per_host = ranks_per_host;
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (TcpEndpoint& endpoint : endpoints)
    threads.emplace_back([&] { EXPECT_NO_THROW(body(endpoint.connect(addresses, options))); });
}

class StallOverTcp : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(WithRanksPerHost, StallOverTcp, testing::Values(1, 2, 4),
                         testing::PrintToStringParamName());

TEST_P(StallOverTcp, IsReportedWhileItLastsAndTheDumpsNameTheLateRank) {
  const TemporaryFolder folder;
  Reports reports;
  run_over_tcp(4, GetParam(), {.warn_after = 100ms, .history_dir = folder.path()}, [&](auto& comm) {
    Elements data(DType::bf16, 1000);
    comm.barrier();
    if (comm.rank() == 3) {
      for (int rank = 0; rank < 3; ++rank)
        ASSERT_TRUE(eventually([&] { return reports.of(rank).size() >= 2; }));
      const HistoryReport merged = merge_history({folder.path()});
      EXPECT_TRUE(merged.found_fault);
      EXPECT_THAT(merged.text, HasSubstr("\n  rank 3 on " + comm.host(3) +
                                         " fell behind at call #2, allreduce of 1000 bf16.\n"
                                         "    rank 3 had come as far as call #1, barrier,"));
      const std::vector<LongWait> own = reports.of(2);
      EXPECT_EQ(own[0].call, "allreduce #2");
      EXPECT_THAT(own[1].late, testing::Contains(3));
      EXPECT_GE(own[0].waited, 100ms);
      EXPECT_GE(own[1].waited, 2 * own[0].waited);
      EXPECT_THAT(own[0].message,
                  HasSubstr("allreduce #2: rank 2 on " + comm.host(2) + " has waited"));
    }
    comm.allreduce(data.buffer());
  });
  const HistoryReport afterwards = merge_history({folder.path()});
  EXPECT_FALSE(afterwards.found_fault) << afterwards.text;
}

TEST(Stall, IsPrintedByTheRankThatWaitsOnlyIfTheLogLevelAsks) {
  for (const char* level : {"off", "warn"}) {
    const Variable log("MPX_LOG", level);
    const Variable after("MPX_WARN_AFTER", "20ms");
    testing::internal::CaptureStderr();
    std::optional<Communicator> waiting;
    std::latch ready(1);
    World{2}.run([&](const Communicator& comm) {
      if (comm.rank() == 1) waiting = comm, ready.count_down();
      ready.wait();
      if (comm.rank() == 0) eventually([&] { return waiting->counters().waiting > 300ms; });
      comm.barrier();
    });
    const std::string text = testing::internal::GetCapturedStderr();
    if (level == std::string("off")) {
      EXPECT_EQ(text, "");
      continue;
    }
    EXPECT_THAT(text,
                testing::ContainsRegex(
                    "mpx: barrier #1: rank 1 on node0 has waited [0-9.]+ s for rank 0 on node0"));
    EXPECT_THAT(text, Not(HasSubstr("shared memory")));
  }
}

TEST(Stall, CountsInTheCountersOfAnAsynchronousCallThatHasNotEnded) {
  for (const Mode& mode : {kShm, kDirect}) {
    std::latch seen(1);
    World{2, mode}.run([&](const Communicator& comm) {
      Elements data(DType::fp32, 10);
      if (comm.rank() == 1) seen.wait();
      const Result result = comm.allreduce(data.buffer(), {.async = true});
      if (comm.rank() == 0) {
        EXPECT_TRUE(eventually([&] { return comm.counters().waiting > 200ms; }));
        EXPECT_FALSE(result.ready());
        seen.count_down();
      }
      const Counters during = comm.counters();
      EXPECT_EQ(during.calls, 1);
      comm.drain();
      EXPECT_TRUE(result.ready());
      const Counters after = comm.counters();
      EXPECT_GE(after.waiting, during.waiting);
      EXPECT_EQ(after.calls, 1);
      std::this_thread::sleep_for(10ms);
      EXPECT_EQ(comm.counters().waiting, after.waiting);
    });
  }
}

std::string merged_in(const TemporaryFolder& folder) {
  const HistoryReport report = merge_history({folder.path()});
  EXPECT_TRUE(report.found_fault) << report.text;
  return report.text;
}

TEST(History, SaysWhoWentAnotherWayAndWhatCameBefore) {
  const TemporaryFolder folder;
  const Variable directory("MPX_HISTORY_DIR", folder.path().c_str());
  World{4, kSeveralHosts}.run([](const Communicator& comm) {
    for (std::size_t count = 1; count <= 300; ++count)
      comm.allreduce(Elements(DType::fp32, count).buffer());
    Elements data(DType::bf16, 64);
    for (int again = 0; again < 1000; ++again) comm.allreduce(data.buffer(), {.op = Op::mean});
    error_of(ErrorCode::mismatch, [&] {
      comm.rank() == 2 ? comm.barrier() : comm.allreduce(data.buffer(), {.op = Op::mean});
    });
  });
  const std::string text = merged_in(folder);
  EXPECT_THAT(text, HasSubstr("dumps of 4 of 4 ranks"));
  EXPECT_THAT(text, HasSubstr("  rank 2 on node2 made a different call at call #1301:\n"
                              "    ranks 0-1, 3: allreduce (mean) of 64 bf16; rank 2: barrier\n"));
  EXPECT_THAT(text, HasSubstr("    #300: allreduce of 300 fp32\n"
                              "    #301 to #1300: allreduce (mean) of 64 bf16\n"));
}

TEST(History, NamesARankThatLeftNoDumpAndOneThatCameAfterTheTimeout) {
  for (const Mode& mode : {kShm, kSeveralHosts}) {
    const TemporaryFolder folder;
    const Variable directory("MPX_HISTORY_DIR", folder.path().c_str());
    std::latch failed(2);
    World{3, mode, {}, 1}.run([&](const Communicator& comm) {
      comm.barrier();
      if (comm.rank() == 1) {
        failed.wait();
        for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
          if (file.path().string().ends_with("-1.json")) std::filesystem::remove(file);
        }
        EXPECT_THAT(merged_in(folder), HasSubstr("rank 1 on " + comm.host(1) +
                                                 " fell behind at call #2, barrier.\n"
                                                 "    rank 1 left no dump"));
      }
      EXPECT_THROW(comm.barrier(), Error);
      if (comm.rank() != 1) failed.count_down();
    });
    EXPECT_THAT(merged_in(folder),
                testing::ContainsRegex("\n  rank 1 on node. fell behind at call #2"));
  }
}

TEST(History, BlamesTheNetworkIfAllRanksCameInTime) {
  struct Cut : Forwarding {
    using Forwarding::Forwarding;
    Batch post(std::span<const Send> sends, std::span<const Receive> receives,
               Stream stream) override {
      return Forwarding::post(is_cut ? sends.first(0) : sends, receives, stream);
    }
    bool is_cut = false;
  };
  const TemporaryFolder folder;
  const World world{2, kSeveralHosts, {}, 2};
  std::latch failed(2);
  world.run_unconnected([&](int /*rank*/, detail::Parts parts) {
    const auto link = std::make_shared<Cut>(parts.host);
    parts.host = link;
    const Communicator comm =
        detail::assemble(parts, {.timeout = 2s, .history_dir = folder.path()});
    comm.barrier();
    link->is_cut = true;
    EXPECT_THROW(comm.barrier(), Error);
    failed.arrive_and_wait();
  });
  EXPECT_THAT(merged_in(folder), HasSubstr("No rank fell behind, but they wait for each other in "
                                           "call #2, barrier.\n    Suspect the network"));
}

// These dumps are also the fixture of version 1. Rank 2 froze while it waited for rank 1.
TEST(History, NamesARankThatFrozeInAWaitAsTheJobNumbersIt) {
  EXPECT_THAT(merge_history({MPX_FIXTURES "/history-v1"}).text,
              HasSubstr("  rank 2 on b (rank 6 of the job) fell behind at call #4, barrier.\n"
                        "    rank 2 fell silent in call #3, allreduce of 8 fp32, after 2026-12-31 "
                        "12:00:01 UTC: it is frozen or dead.\n"
                        "    ranks 0-1 waited, for up to 8 s.\n"));
}

TEST(History, IsRefusedWithTheCauseIfItIsDamagedOrCannotBeWritten) {
  const TemporaryFolder folder;
  const auto refusal = [&](ErrorCode code) {
    return error_of(code, [&] { merge_history({folder.path()}); });
  };
  EXPECT_THAT(refusal(ErrorCode::file), HasSubstr("there is no dump"));
  World{1}.run([&](const Communicator& /*comm*/) { dump_history(folder.path()); });
  EXPECT_FALSE(merge_history({folder.path()}).found_fault);
  const std::filesystem::path file = *std::filesystem::directory_iterator(folder.path());
  std::filesystem::resize_file(file, 60);
  EXPECT_THAT(refusal(ErrorCode::format), HasSubstr(file.string()));
  std::ofstream(file) << R"({"format": "mpx-history", "version": 2})";
  EXPECT_THAT(refusal(ErrorCode::format), HasSubstr("newer"));

  World{2}.run_unconnected([&](int rank, const detail::Parts& parts) {
    const CommOptions options = {.history_dir = rank == 1 ? file / "below" : folder.path()};
    EXPECT_THAT(error_of(ErrorCode::file, [&] { detail::assemble(parts, options); }),
                HasSubstr("rank 1: cannot write to " + (file / "below").string()));
  });
}

}  // namespace
}  // namespace mpx::test
