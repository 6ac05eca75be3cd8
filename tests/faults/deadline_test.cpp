// Late ranks and failing transports.
#include <atomic>
#include <cstring>
#include <latch>
#include <mutex>
#include <thread>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/forwarding.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::HasSubstr;

class Deadline : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(By, Deadline, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

// Long enough that set-up does not time out on a busy machine.
constexpr double kTimeout = 1;

// Collects the survivors' errors.
struct Errors {
  void add(const std::string& text) {
    const std::lock_guard lock(mutex);
    texts.push_back(text);
  }
  std::mutex mutex;
  std::vector<std::string> texts;
};

TEST_P(Deadline, ALateRankIsNamedAndLaterCallsFailEverywhere) {
  Errors errors;
  std::latch survivors(4);
  World{5, GetParam(), {}, kTimeout}.run([&](const Communicator& comm) {
    Elements data(DType::bf16, 100'000);
    comm.barrier();
    if (comm.rank() == 3) {
      survivors.wait();
      EXPECT_THROW(comm.allreduce(data.buffer()), Error);
    } else {
      errors.add(error_of(ErrorCode::timeout, [&] { comm.allreduce(data.buffer()); }));
      survivors.count_down();
    }
    EXPECT_THAT(error_of(ErrorCode::aborted, [&] { comm.barrier(); }),
                HasSubstr("barrier #3: the communicator failed earlier, in allreduce #2"));
  });
  const std::string host = "node" + std::to_string(GetParam().host_of(3));
  EXPECT_THAT(errors.texts, testing::Each(HasSubstr("allreduce #2: ")));
  // The first to time out may be waiting for a rank that waits for the late one.
  EXPECT_THAT(errors.texts, Contains(HasSubstr("timed out after 1 s waiting for rank")));
  EXPECT_THAT(errors.texts, Contains(HasSubstr("waiting for rank 3 on " + host)));
}

TEST_P(Deadline, SetUpHasADeadline) {
  Errors errors;
  const World world{3, GetParam(), {}, 0.2};
  world.run_unconnected([&](int rank, const detail::Parts& parts) {
    if (rank != 1)
      errors.add(error_of(ErrorCode::timeout, [&] { detail::assemble(parts, world.options()); }));
  });
  EXPECT_THAT(errors.texts,
              Contains(HasSubstr("set-up: rank 0 timed out after 0.2 s waiting for rank 1")));
}

TEST_P(Deadline, ASlowRankWithinTheDeadlineIsNoError) {
  World{2, GetParam(), {}, 30}.run([](const Communicator& comm) {
    if (comm.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    expect_usable(comm);
  });
}

// Fails at a chosen batch, and may claim that it cannot stop its transfers.
class FailingTransport final : public Forwarding {
 public:
  using Forwarding::Forwarding;

  [[nodiscard]] bool accepts_user_buffers() const override { return false; }
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    if (!receives.empty()) last_receive = receives.front();
    if (--posts_left == 0) throw std::runtime_error("the cable is cut");
    return Forwarding::post(sends, receives, stream);
  }
  bool abort() noexcept override { return !Forwarding::abort(); }

  int posts_left = -1;
  Receive last_receive{};
};

TEST(FailingTransport, InTheMiddleOfACallFailsItAndKeepsItsMemoryAlive) {
  const World world{3, {"", Algorithm::direct, own_host}, tiny_chunks(), kTimeout};
  world.run_unconnected([&](int rank, detail::Parts parts) {
    const auto transport = std::make_shared<FailingTransport>(parts.host);
    parts.host = transport;
    {
      const Communicator comm = detail::assemble(parts, world.options());
      Elements data(DType::bf16, 100'000);
      if (rank == 1) transport->posts_left = 9;
      const std::string error = error_of(rank == 1 ? ErrorCode::transport : ErrorCode::timeout,
                                         [&] { comm.allreduce(data.buffer()); });
      EXPECT_THAT(error, ContainsRegex(rank == 1 ? "allreduce #1: the cable is cut"
                                                 : "waiting for ranks? (0-)?1"));
      error_of(ErrorCode::aborted, [&] { comm.barrier(); });
    }
    // A late message arrives. This would fault if the memory had been freed.
    std::memset(transport->last_receive.data, 1, transport->last_receive.bytes);
  });
}

TEST(Threads, ASecondThreadInACallIsRefused) {
  std::atomic<bool> refused = false;
  World{2, kShm}.run([&](const Communicator& comm) {
    if (comm.rank() == 1) {
      refused.wait(false);
      comm.barrier();
      return;
    }
    // The first of the two waits for rank 1, which comes only once the second has been refused.
    const auto call = [&] {
      try {
        comm.barrier();
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr("another thread is in a call"));
        refused = true;
        refused.notify_all();
      }
    };
    const std::jthread other(call);
    call();
  });
  EXPECT_TRUE(refused);
}

TEST(Threads, AnAsynchronousCallBesideAnotherThreadsCallIsRefused) {
  std::latch refused(1);
  World{2, kShm}.run([&](const Communicator& comm) {
    if (comm.rank() == 1) {
      refused.wait();
      comm.barrier();
      return;
    }
    // The check runs once the barrier has waited for a while.
    static std::atomic<bool> waiting;
    set_interrupt_check([] {
      waiting = true;
      waiting.notify_all();
      return false;
    });
    const std::jthread other([&] {
      waiting.wait(false);
      EXPECT_THAT(
          error_of(ErrorCode::invalid_argument, [&] { comm.allreduce(Buffer(), {.async = true}); }),
          HasSubstr("another thread is in a call"));
      refused.count_down();
    });
    comm.barrier();
    set_interrupt_check(nullptr);
  });
}

TEST(Threads, ThatRaceToMakeAsynchronousCallsAreServedOrRefused) {
  for (int round = 0; round < 50; ++round) {
    World{1, kDirect}.run([](const Communicator& comm) {
      std::atomic<std::uint64_t> served = 0;
      const auto call = [&] {
        float value = 3;
        try {
          comm.allreduce(Buffer{&value, 1}, {.scale = 2, .async = true}).wait();
          ++served;
          EXPECT_EQ(value, 6);
        } catch (const Error& error) {
          EXPECT_THAT(error.what(), HasSubstr("another thread is in a call"));
        }
      };
      std::array threads{std::thread(call), std::thread(call), std::thread(call)};
      for (std::thread& thread : threads) thread.join();
      EXPECT_GT(served, 0);
      EXPECT_EQ(comm.counters().calls, served);
    });
  }
}

TEST(Interrupts, EndAWaitAndFailTheCommunicatorOnTheWholeHost) {
  static thread_local bool interrupting = false;
  set_interrupt_check([] { return interrupting; });
  std::latch failed(2);
  World{3, kShm}.run([&](const Communicator& comm) {
    if (comm.rank() == 2) return failed.wait();
    interrupting = comm.rank() == 0;
    EXPECT_THAT(error_of(ErrorCode::aborted, [&] { comm.barrier(); }),
                HasSubstr(interrupting ? "interrupted" : "rank 0 on node0 was interrupted"));
    EXPECT_THAT(error_of(ErrorCode::aborted, [&] { comm.barrier(); }), HasSubstr("failed earlier"));
    failed.count_down();
  });
  set_interrupt_check(nullptr);
}

TEST(Interrupts, OfAWaitForAResultLeaveTheCallGoing) {
  static thread_local bool interrupting = false;
  set_interrupt_check([] { return interrupting; });
  std::latch interrupted(1);
  World{2, kShm}.run([&](const Communicator& comm) {
    float value = 1;
    if (comm.rank() == 1) interrupted.wait();
    const Result result = comm.allreduce(Buffer{&value, 1}, {.async = true});
    if (comm.rank() == 0) {
      interrupting = true;
      error_of(ErrorCode::aborted, [&] { result.wait(); });
      interrupting = false;
      interrupted.count_down();
    }
    result.wait();
    EXPECT_EQ(value, 2);
  });
  set_interrupt_check(nullptr);
}

TEST(ARankThatIsGone, IsNamedLongBeforeTheDeadline) {
  World{3, kShm}.run([](const Communicator& comm) {
    if (comm.rank() == 1) return;
    EXPECT_THAT(error_of(ErrorCode::timeout, [&] { comm.barrier(); }),
                HasSubstr("rank 1 on node0 is gone"));
  });
}

TEST(Abort, EndsTheCallOfAnotherThreadAndAllLaterOnes) {
  std::latch ended(1);
  World{2}.run([&](const Communicator& comm) {
    if (comm.rank() == 1) return ended.wait();
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      comm.abort();
    });
    for (int call = 0; call < 2; ++call) error_of(ErrorCode::aborted, [&] { comm.barrier(); });
    ended.count_down();
  });
}

TEST(SetTimeout, HoldsForTheNextCall) {
  std::latch ended(1);
  World{2}.run([&](const Communicator& comm) {
    if (comm.rank() == 1) return ended.wait();
    error_of(ErrorCode::invalid_argument, [&] { comm.set_timeout({}); });
    comm.set_timeout(std::chrono::milliseconds(200));
    EXPECT_THAT(error_of(ErrorCode::timeout, [&] { comm.barrier(); }),
                testing::HasSubstr("after 0.2 s"));
    ended.count_down();
  });
}

}  // namespace
}  // namespace mpx::test
