// The bytes that cross a transport.
#include <thread>

#include "support/expectations.hpp"
#include "support/thread_network.hpp"

namespace mpx::test {
namespace {

using oracle::Collective;

constexpr int kRanks = 4;
constexpr std::size_t kCount = 1 << 20;

// The most that any rank sends, in bytes an element of the whole vector.
double most_sent(Collective collective, DType in, DType out) {
  ThreadNetwork network(kRanks);
  {
    std::vector<std::jthread> ranks;
    ranks.reserve(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks.emplace_back([&, rank] {
        const Communicator comm(network.transport(rank, std::to_string(rank)));
        expect_right(comm, {.collective = collective,
                            .ranks = kRanks,
                            .buffers = {{.count = kCount, .in = in, .out = out, .period = 101}}});
      });
    }
  }
  std::size_t most = 0;
  for (int rank = 0; rank < kRanks; ++rank) most = std::max(most, network.bytes_sent(rank));
  return static_cast<double>(most) / kCount;
}

TEST(Traffic, ALargeAllreduceSendsTheBytesOfARing) {
  EXPECT_NEAR(most_sent(Collective::allreduce, DType::bf16, DType::bf16), 2 * 2 * 0.75, 0.01);
}

TEST(Traffic, AReduceScatterSendsTheInputType) {
  EXPECT_NEAR(most_sent(Collective::reduce_scatter, DType::e4m3fn, DType::fp32), 0.75, 0.01);
}

TEST(Traffic, AConvertingAllgatherSendsTheNarrowerType) {
  EXPECT_NEAR(most_sent(Collective::allgather, DType::fp32, DType::bf16), 2 * 0.75, 0.01);
  EXPECT_NEAR(most_sent(Collective::allgather, DType::bf16, DType::fp32), 2 * 0.75, 0.01);
}

TEST(Traffic, ABroadcastsRootDoesNotSendEveryRankAWholeCopy) {
  EXPECT_NEAR(most_sent(Collective::broadcast, DType::uint8, DType::uint8), 2 * 0.75, 0.01);
}

}  // namespace
}  // namespace mpx::test
