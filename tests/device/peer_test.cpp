// The peer kernels, with ranks as threads. These tests also run where all share one GPU. So each
// rank has a stream of its own, and none allocates, frees or uses the default stream while a kernel
// waits.
#include <barrier>
#include <deque>

#include "device/peer_problems.hpp"
#include "device/streams.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

// Each rank queues all of its calls before it waits for any.
void expect_right_in_a_row(const World& world, const std::vector<oracle::Problem>& problems) {
  std::barrier meet(world.size);
  world.run([&](const Communicator& comm) {
    const SideStream stream;
    std::deque<oracle::Trial> trials;
    for (const oracle::Problem& problem : problems) trials.emplace_back(problem, comm.rank());
    meet.arrive_and_wait();
    std::vector<Result> results;
    results.reserve(trials.size());
    for (const oracle::Trial& trial : trials) results.push_back(trial.call(comm, stream));
    stream.wait();
    meet.arrive_and_wait();
    for (std::size_t i = 0; i < trials.size(); ++i) expect_right(trials[i], results[i].found_inf());
  });
}

class PeerKernels : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(On, PeerKernels, testing::Values(2, 3, 8),
                         testing::PrintToStringParamName());

TEST_P(PeerKernels, GiveTheContractsBitsInManyRounds) {
  const int ranks = GetParam();
  expect_right_in_a_row({ranks, kPeer, tiny_chunks()}, peer_problems(ranks, 6000 * ranks));
}

TEST_P(PeerKernels, GiveThemInPiecesOfTheUsualSize) {
  const int ranks = GetParam();
  std::vector<oracle::Problem> problems;
  for (const oracle::Collective collective : oracle::all_collectives()) {
    for (const std::size_t count : {24 * 1000, 24 * 20'000}) {
      problems.push_back(
          {collective,
           ranks,
           {{.count = count, .in = DType::bf16, .out = DType::bf16, .period = 4099}}});
      problems.back().memory = Memory::device;
    }
  }
  expect_right_in_a_row({ranks, kPeer}, problems);
}

TEST_P(PeerKernels, TakeAListOfSeveralLaunches) {
  const int ranks = GetParam();
  std::vector<oracle::Problem> problems;
  for (const oracle::Collective collective : oracle::all_collectives()) {
    oracle::Problem& problem = problems.emplace_back(oracle::Problem{collective, ranks});
    problem.memory = Memory::device;
    problem.check_inf = true;
    for (std::size_t i = 0; i < 120; ++i)
      problem.buffers.push_back(
          {.count = i % 7 * 24, .in = DType::fp16, .seed = i, .multipliers = i % 3 == 0});
    // The flag of the first launch must reach the result of the last.
    problem.buffers[1].pattern = oracle::Pattern::one_nan;
    problems.push_back({collective, ranks, {{.count = 24}}});
    problems.back().memory = Memory::device;
  }
  expect_right_in_a_row({ranks, kPeer, tiny_chunks()}, problems);
}

TEST(PeerEpochs, WrapAround) {
  // The self-test takes the first few.
  for (const int before : {0, 1, 2, 40}) {
    detail::Tuning tuning = tiny_chunks();
    tuning.first_sequence = (std::uint64_t{1} << 32) - before;
    const oracle::Problem problem = {
        .ranks = 3, .buffers = {{.count = 9000}}, .memory = Memory::device};
    expect_right_in_a_row({3, kPeer, tuning, 20}, std::vector(4, problem));
  }
}

TEST(PeerGraphs, ReplayBetweenOtherCalls) {
  std::barrier meet(3);
  World{3, kPeer, tiny_chunks(), 20}.run([&](const Communicator& comm) {
    const SideStream stream;
    Elements small = repeated(100, 1);
    Elements large = repeated(5000, 1);
    Status status(comm.device());
    (void)status.found_inf();
    const Graph graph(stream, [&] {
      comm.allreduce(small.buffer(), {.stream = stream, .status = &status});
      comm.allreduce(large.buffer(), {.stream = stream, .status = &status});
    });
    meet.arrive_and_wait();
    for (int replay = 0; replay < 3; ++replay) {
      graph.launch(stream);
      if (replay == 1) comm.allreduce(small.buffer(), {.stream = stream});
    }
    stream.wait();
    meet.arrive_and_wait();
    EXPECT_FALSE(status.found_inf());
    EXPECT_THAT(small.values(), Each(81));
    EXPECT_THAT(large.values(), Each(27));
  });
}

TEST(PeerFailure, OnlyTheLateRankIsNamed) {
  std::barrier meet(4);
  World{4, kPeer, {}, 3, /*check_arguments=*/false}.run([&](const Communicator& comm) {
    const SideStream stream;
    Elements data = repeated(1000, 1);
    meet.arrive_and_wait();
    std::string message;
    const auto call = [&] {
      try {
        comm.allreduce(data.buffer(), {.stream = stream}).wait();
      } catch (const Error& error) {
        message = error.what();
      }
    };
    if (comm.rank() != 2) call();
    meet.arrive_and_wait();
    if (comm.rank() == 2) call();
    meet.arrive_and_wait();
    // The first to give up tells the others.
    EXPECT_THAT(message, testing::AnyOf(AllOf(HasSubstr("on the device, in allreduce #1"),
                                              HasSubstr("waiting for rank 2 on node0 (")),
                                        HasSubstr("a rank that had failed")));
    EXPECT_THAT(data.values(), Each(1));
  });
}

TEST(PeerFailure, AMismatchIsReportedWithNoHandshake) {
  for (const std::size_t other_count : {1001, 100'000}) {
    std::barrier meet(3);
    World{3, kPeer, {}, 60, /*check_arguments=*/false}.run([&](const Communicator& comm) {
      const SideStream stream;
      Elements data = repeated(comm.rank() == 1 ? other_count : 1000, 1);
      meet.arrive_and_wait();
      const Result result = comm.allreduce(data.buffer(), {.stream = stream});
      EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { result.wait(); }),
                  HasSubstr("the ranks were in different calls or had different arguments"));
      meet.arrive_and_wait();
      EXPECT_THAT(data.values(), Each(1));
      error_of(ErrorCode::aborted, [&] { comm.barrier(); });
    });
  }
}

}  // namespace
}  // namespace mpx::test
