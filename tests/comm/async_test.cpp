// Calls on host memory that go on in the background.
#include <cmath>
#include <latch>
#include <thread>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/forwarding.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class Async : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(By, Async, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

Elements filled(std::size_t count, int value) {
  return floats(Values(count, static_cast<float>(value)));
}

TEST_P(Async, ACallReturnsBeforeThePeersComeAndFinishesUnattended) {
  std::latch started(1);
  World{3, GetParam()}.run([&](const Communicator& comm) {
    Elements data = filled(100'000, comm.rank() + 1);
    if (comm.rank() != 0) started.wait();
    // The others are not asynchronous.
    const Result result = comm.allreduce(data.buffer(), {.async = comm.rank() == 0});
    if (comm.rank() == 0) {
      EXPECT_FALSE(result.ready());
      started.count_down();
    }
    while (!result.ready()) std::this_thread::yield();
    EXPECT_THAT(data.values(), Each(6));
    EXPECT_FALSE(result.found_inf());
  });
}

TEST_P(Async, CallsRunInOrderAndKeepTheirOwnOptionsAndLists) {
  World{3, GetParam(), tiny_chunks()}.run([](const Communicator& comm) {
    const std::vector<std::size_t> counts = {1000, 0, 2000};
    Elements whole = filled(3000, comm.rank() + 1);
    Elements shard = filled(counts[comm.rank()], 0);
    std::vector<Result> results;
    {
      std::vector list = {whole.buffer()};
      ReduceOptions options{.scale = 2, .async = true};
      results.push_back(comm.broadcast(list, /*root=*/1, {.async = true}));  // 2
      results.push_back(comm.allreduce(list, options));                      // 12
      options.counts = counts;
      results.push_back(comm.reduce_scatter(whole.buffer(), shard.buffer(), options));  // 72
      results.push_back(
          comm.allgather(shard.buffer(), whole.buffer(), {.counts = counts, .async = true}));
      list[0] = {};
      options.counts.assign(3, 7);
    }
    results.back().wait();
    for (const Result& result : results) EXPECT_TRUE(result.ready());
    EXPECT_THAT(whole.values(), Each(72));

    comm.allreduce(whole.buffer(), {.async = true});
    comm.allreduce(whole.buffer());
    EXPECT_THAT(whole.values(), Each(648));
  });
}

TEST_P(Async, AStatusWaitsForItsCallsAndEachResultKeepsItsFlag) {
  World{2, GetParam()}.run([](const Communicator& comm) {
    Elements bad = floats({1, comm.rank() == 1 ? INFINITY : 1});
    Elements good = filled(50'000, 1);
    Status status;
    const Result first = comm.allreduce(bad.buffer(), {.status = &status, .async = true});
    first.wait();
    const Result second = comm.allreduce(good.buffer(), {.status = &status, .async = true});
    EXPECT_TRUE(status.found_inf());
    EXPECT_TRUE(second.ready());
    EXPECT_TRUE(first.found_inf());
    EXPECT_FALSE(second.found_inf());
    comm.allreduce(bad.buffer(), {.status = &status, .async = true});
    status.reset();
    comm.barrier();
    EXPECT_FALSE(status.found_inf());
  });
}

TEST_P(Async, AMistakeReachesEveryoneWhoWaitsAndLaterCallsRun) {
  World{2, GetParam()}.run([](const Communicator& comm) {
    Elements data = filled(10, 1);
    Status status;
    const Result wrong =
        comm.allreduce(data.part(0, 9 + comm.rank()), {.status = &status, .async = true});
    const Result right = comm.allreduce(data.buffer(), {.async = true});
    comm.barrier();
    EXPECT_FALSE(right.found_inf());
    EXPECT_THAT(data.values(), Each(2));
    const auto text = HasSubstr("allreduce #1: count differs: rank 0 has 9, rank 1 has 10");
    std::thread([&] {
      EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { wrong.wait(); }), text);
    }).join();
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { wrong.wait(); }), text);
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { static_cast<void>(status.found_inf()); }),
                text);
    expect_usable(comm);
  });
}

TEST_P(Async, AnErrorThatWasDroppedFailsTheNextCallOnce) {
  World{2, GetParam()}.run([](const Communicator& comm) {
    Elements data = filled(10, 1);
    {
      const Result wrong = comm.allreduce(data.part(0, 9 + comm.rank()), {.async = true});
      if (comm.rank() == 0) error_of(ErrorCode::mismatch, [&] { wrong.wait(); });
    }
    EXPECT_THAT(
        error_of(ErrorCode::invalid_argument, [&] { comm.barrier(); }),
        HasSubstr("rank 1: nobody waited for an asynchronous call that failed: allreduce #1"));
    expect_usable(comm);
  });
}

TEST_P(Async, ATimeoutReachesTheWaiterAndAbortsWhatIsQueued) {
  std::latch done(1);
  World{2, GetParam(), {}, 1}.run([&](const Communicator& comm) {
    if (comm.rank() == 1) return done.wait();
    Elements data = filled(10, 1);
    const Result first = comm.allreduce(data.buffer(), {.async = true});
    const Result second = comm.allreduce(data.buffer(), {.async = true});
    error_of(ErrorCode::aborted, [&] { second.wait(); });
    EXPECT_THAT(error_of(ErrorCode::timeout, [&] { first.wait(); }),
                HasSubstr("waiting for rank 1"));
    done.count_down();
  });
}

TEST_P(Async, DestructionFinishesWhatIsQueued) {
  const World world{2, GetParam()};
  world.run_unconnected([&](int /*rank*/, const detail::Parts& parts) {
    Elements data = filled(100'000, 1);
    Result last;
    {
      const Communicator comm = detail::assemble(parts, world.options());
      ErrorFeedback feedback;
      for (int i = 0; i < 5; ++i)
        last = comm.allreduce(data.buffer(),
                              {.wire = Wire::bf16, .feedback = &feedback, .async = true});
      feedback = {};
    }
    EXPECT_TRUE(last.ready());
    EXPECT_THAT(data.values(), Each(32));
  });
}

TEST_P(Async, ARankThatRefusesFailsTheOthersCall) {
  World{3, GetParam()}.run([](const Communicator& comm) {
    Elements data = floats({1, 2});
    const std::string text = error_of(ErrorCode::invalid_argument, [&] {
      if (comm.rank() == 2) comm.refuse("its tensor is strided");
      comm.allreduce(data.buffer(), {.async = comm.rank() == 0}).wait();
    });
    EXPECT_THAT(text, HasSubstr("#1: rank 2: its tensor is strided"));
    EXPECT_THAT(data.values(), ElementsAre(1, 2));
    expect_usable(comm);
  });
}

// Fails the test if another thread calls it.
class OneThreadTransport : public Forwarding {
 public:
  using Forwarding::Forwarding;
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    EXPECT_EQ(std::this_thread::get_id(), thread_);
    return Forwarding::post(sends, receives, stream);
  }
  [[nodiscard]] bool works_in_background() const override { return false; }

 private:
  std::thread::id thread_ = std::this_thread::get_id();
};

TEST(AsyncCall, StaysOnTheCallersThreadIfTheTransportMust) {
  const World world{2, kDirect};
  world.run_unconnected([&](int rank, const detail::Parts& parts) {
    const Communicator comm(std::make_shared<OneThreadTransport>(parts.host), world.options());
    Elements data = filled(10, 1);
    EXPECT_TRUE(comm.allreduce(data.buffer(), {.async = true}).ready());
    EXPECT_THAT(data.values(), Each(2));
    const Result wrong = comm.allreduce(data.part(0, 9 + rank), {.async = true});
    error_of(ErrorCode::mismatch, [&] { wrong.wait(); });
  });
}

}  // namespace
}  // namespace mpx::test
