// The messages and bytes of each algorithm, against the formulas of the manual, and what stays
// bounded as ranks grow.
#include <map>
#include <thread>

#include "engine/resources.hpp"
#include "support/expectations.hpp"
#include "support/forwarding.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

using oracle::Collective;

// Counts apart from the library. It has neither optional ability, so a message is one send.
class Meter final : public Forwarding {
 public:
  using Forwarding::Forwarding;

  [[nodiscard]] std::size_t max_unsized_bytes() const override { return 0; }
  [[nodiscard]] bool accepts_user_buffers() const override { return false; }
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    for (const Send& send : sends) {
      ++sent[send.peer].messages;
      sent[send.peer].bytes += send.bytes;
    }
    most_open = std::max(most_open, open_ += sends.size() + receives.size());
    const Batch batch = Forwarding::post(sends, receives, stream);
    requests_[batch] = sends.size() + receives.size();
    return batch;
  }
  std::vector<int> wait(Batch batch, Stream stream, Deadline deadline) override {
    open_ -= requests_.extract(batch).mapped();
    return Forwarding::wait(batch, stream, deadline);
  }

  std::map<int, Traffic> sent;
  std::size_t most_open = 0;

 private:
  std::map<Batch, std::size_t> requests_;
  std::size_t open_ = 0;
};

// Of one call, summed over the ranks of the first host.
struct Sent {
  double messages = 0;
  double bytes = 0;
  double bytes_within = 0;
  std::size_t most_open = 0;  // On one of them.
  std::size_t scratch = 0;
  std::size_t most_peers = 0;  // On other hosts, of any rank.
};

Sent measure(const World& world, oracle::Problem problem) {
  problem.ranks = world.size;
  for (oracle::BufferSpec& spec : problem.buffers) spec.period = 128;
  Sent all;
  std::mutex mutex;
  world.run_unconnected([&](int rank, detail::Parts parts) {
    const auto meter = std::make_shared<Meter>(parts.host);
    parts.host = meter;
    const Communicator comm = detail::assemble(parts, world.options());
    meter->sent.clear();
    oracle::Trial trial(problem, rank);
    trial.run(comm);
    const Counters counters = comm.counters();
    Traffic crossing;
    std::erase_if(meter->sent, [&](auto& to) { return comm.host(to.first) == comm.host(rank); });
    for (const auto& [peer, traffic] : meter->sent)
      crossing = {crossing.messages + traffic.messages, crossing.bytes + traffic.bytes};
    EXPECT_EQ(counters.calls, 1);
    EXPECT_EQ(counters.between_hosts.messages, crossing.messages);
    EXPECT_EQ(counters.between_hosts.bytes, crossing.bytes);
    EXPECT_EQ(trial.verify(oracle::Trial::Scope::share).mismatches, 0);
    const std::lock_guard lock(mutex);
    all.most_peers = std::max(all.most_peers, meter->sent.size());
    if (comm.host(rank) != comm.host(0)) return;
    all.messages += static_cast<double>(crossing.messages);
    all.bytes += static_cast<double>(crossing.bytes);
    all.bytes_within += static_cast<double>(counters.within_host.bytes);
    all.most_open = std::max(all.most_open, meter->most_open);
    all.scratch = std::max(all.scratch, comm.scratch_bytes());
  });
  return all;
}

constexpr double kCount = 3 << 20;

oracle::Problem large(Collective collective, DType in = DType::bf16, DType out = DType::bf16,
                      Wire wire = Wire::exact) {
  return {.collective = collective,
          .buffers = {{.count = static_cast<std::size_t>(kCount), .in = in, .out = out}},
          .wire = wire};
}

// Between hosts, for each element of the whole vector.
double bytes_of_each(const World& world, const oracle::Problem& problem) {
  return measure(world, problem).bytes / kCount;
}

template <int kRanks>
World hosts(int count, Algorithm algorithm = Algorithm::automatic) {
  return {count * kRanks, {"", algorithm, hosts_of<kRanks>}};
}

TEST(Traffic, DirectExchangeSendsTheBytesOfARing) {
  const World world{4, kSeveralHosts};
  EXPECT_NEAR(bytes_of_each(world, large(Collective::allreduce)), (2 + 2) * 0.75, 0.01);
  EXPECT_NEAR(bytes_of_each(world, large(Collective::reduce_scatter, DType::e4m3fn, DType::fp32)),
              0.75, 0.01);
  EXPECT_NEAR(bytes_of_each(world, large(Collective::allgather, DType::fp32, DType::bf16)),
              2 * 0.75, 0.01);
  EXPECT_NEAR(bytes_of_each(world, large(Collective::allgather, DType::bf16, DType::fp32)),
              2 * 0.75, 0.01);
  EXPECT_NEAR(bytes_of_each(world, large(Collective::broadcast, DType::uint8, DType::uint8)),
              2 * 0.75, 0.01);
}

TEST(Traffic, MessagesAreTheHandshakesAndOneForEachPeerPhaseAndRound) {
  // Messages of 256 KiB: 6 rounds of bf16 for each of 4 owners, and 3 of fp32 for each of 16.
  EXPECT_EQ(measure({4, kSeveralHosts}, large(Collective::allreduce)).messages, 2 + 2 * 3 * 6);
  EXPECT_EQ(measure(hosts<4>(4), large(Collective::allreduce)).messages, 4 * (2 + 2 * 3 * 3));
}

TEST(Traffic, DoublingSendsAllPartialSumsAtEachLevel) {
  const Sent sent = measure({8, {"", Algorithm::doubling, own_host}}, large(Collective::allreduce));
  EXPECT_NEAR(sent.bytes / kCount, 3 * 4, 0.02);
  EXPECT_EQ(sent.messages, 3 + 3 * kCount * 4 / (64 << 10));
}

TEST(Traffic, TwoLevelsSendEachSubtreesSumAndEachResultOnce) {
  const Sent sent = measure(hosts<4>(2), large(Collective::allreduce));
  EXPECT_NEAR(sent.bytes / kCount, (4 + 2) / 2.0, 0.01);
  EXPECT_NEAR(sent.bytes_within / kCount, 3 * (2 + 2), 0.02);
  EXPECT_NEAR(bytes_of_each(hosts<4>(2, Algorithm::direct), large(Collective::allreduce)), 8, 0.02);
  EXPECT_NEAR(bytes_of_each(hosts<4>(3), large(Collective::reduce_scatter)), 4 * 2 / 3.0, 0.01);
  EXPECT_NEAR(bytes_of_each(hosts<4>(3), large(Collective::allgather)), 2 * 2 / 3.0, 0.01);
  // Subtrees of 4 and 2.
  EXPECT_NEAR(bytes_of_each(hosts<6>(2), large(Collective::allreduce)), (4 + 4 + 2) / 2.0, 0.01);
}

TEST(Traffic, TheAutomaticChoiceNeverSendsMoreThanAFlatExchange) {
  // Two inputs of one byte are shorter than their sum, and ranks placed in turn have no subtrees.
  const oracle::Problem narrow = large(Collective::allreduce, DType::e5m2, DType::e5m2);
  EXPECT_NEAR(bytes_of_each(hosts<2>(2), narrow), (2 + 1) / 2.0, 0.01);
  EXPECT_NEAR(bytes_of_each(hosts<2>(2, Algorithm::direct), narrow), 2, 0.01);
  EXPECT_NEAR(
      bytes_of_each({8, {"", Algorithm::automatic, round_robin<2>}}, large(Collective::allreduce)),
      (4 * 2 + 2) / 2.0, 0.01);
}

TEST(Traffic, ALossyWireSendsOneCodeEachWayOnAnyLayout) {
  for (const Wire wire : kLossyWires) {
    const double width = wire == Wire::bf16 || wire == Wire::fp16 ? 2 : 1 + 1.0 / 32;
    const oracle::Problem problem = large(Collective::allreduce, DType::bf16, DType::bf16, wire);
    for (const World& world : {hosts<1>(2), World{6, {"", Algorithm::automatic, round_robin<2>}}})
      EXPECT_NEAR(bytes_of_each(world, problem), width, 0.01) << to_string(wire);
  }
}

TEST(Traffic, SharedMemoryCountsWithinTheHost) {
  const Sent sent = measure({3, kShm}, large(Collective::allreduce));
  EXPECT_EQ(sent.bytes, 0);
  EXPECT_NEAR(sent.bytes_within / kCount, 2 * (2 + 2), 0.02);
}

TEST(Counters, WaitingIsTheTimeThatALateRankCosts) {
  for (const Mode& mode : {kShm, kDirect}) {
    std::atomic<bool> called = false;
    World{2, mode}.run([&](const Communicator& comm) {
      while (comm.rank() == 1 && !called) std::this_thread::yield();
      if (comm.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(400));
      const auto start = std::chrono::steady_clock::now();
      called = true;
      comm.barrier();
      EXPECT_LE(comm.counters().waiting, std::chrono::steady_clock::now() - start);
      EXPECT_GE(comm.counters().waiting.count(), comm.rank() == 0 ? 0.1 : 0);
    });
  }
}

TEST(Scale, Of256RanksIn32HostsOf8HasTheContractsBitsAndTheFormulasBytes) {
  const World world = hosts<8>(32);
  std::vector<oracle::Problem> problems;
  for (const Collective collective : oracle::all_collectives()) {
    for (const Wire wire : {Wire::exact, Wire::mxfp8}) {
      if (collective == Collective::broadcast && wire != Wire::exact) continue;
      problems.push_back({.collective = collective,
                          .ranks = world.size,
                          .buffers = {{.count = std::size_t{256} * 2100,
                                       .in = DType::bf16,
                                       .pattern = oracle::Pattern::ordered,
                                       .period = 509}},
                          .wire = wire,
                          .root = 77});
    }
  }
  expect_all_right(world, problems);

  oracle::Problem problem = large(Collective::allreduce);
  problem.buffers[0].count = 1 << 20;
  const Sent sent = measure(world, problem);
  EXPECT_NEAR(sent.bytes / (1 << 20), (4 + 2) * 31 / 32.0, 0.1);
  EXPECT_EQ(sent.messages, 8 * (5 + 2 * 31));
  EXPECT_LE(sent.scratch, 37 << 20);
}

TEST(Scale, OpenRequestsStayBounded) {
  const Sent sent =
      measure({150, {"", Algorithm::direct, own_host}}, {.buffers = {{.count = 900'000}}});
  EXPECT_GT(sent.messages, 4 * 149);
  EXPECT_LE(sent.most_open, 256);
}

// The manual's formulas for an allreduce of bf16 among groups of hosts, for one rank.
struct Formulas {
  Formulas(int ranks_per_host, int group, int groups, double count, double message)
      : peers(group - 1 + groups - 1) {
    const double hosts = group * groups;
    const double ranks = ranks_per_host * hosts;
    const double rounds = std::ceil(count / ranks * 4 / message);
    messages = std::log2(hosts) + 2 * peers * rounds;
    // Each chunk has a header of 64 bytes, and so has the handshake its fixed size.
    const double chunks = 2 * rounds * ((group - 1) * groups + groups - 1);
    bytes = (4 + 2) * count * (hosts - 1) / ranks + 64 * chunks + 1152 * std::log2(hosts);
  }

  double peers;
  double messages;
  double bytes;
};

detail::Topology topology_of(int hosts, int ranks_per_host, int rank = 0) {
  std::vector<int> indices(static_cast<std::size_t>(hosts) * ranks_per_host);
  for (int other = 0; other < std::ssize(indices); ++other) indices[other] = other / ranks_per_host;
  return {indices, rank, detail::Tuning().ungrouped_hosts};
}

TEST(Scale, Of256RanksIn8GroupsOf8HostsHasTheFormulasPeersMessagesAndBytes) {
  World world = hosts<4>(64);
  world.tuning.transport_slot_bytes = 4096;
  oracle::Problem problem = large(Collective::allreduce);
  problem.buffers[0].count = 1 << 19;
  const Sent sent = measure(world, problem);
  const Formulas expected(4, 8, 8, 1 << 19, 4096);
  EXPECT_EQ(sent.most_peers, expected.peers);
  EXPECT_EQ(sent.messages, 4 * expected.messages);
  EXPECT_EQ(sent.bytes, 4 * expected.bytes);
}

// Too many for threads, so these work out the teams and the slots as a rank does.
TEST(Scale, On1024HostsOf8ARankHas62PeersAndLongMessages) {
  const detail::Topology topology = topology_of(1024, 8, 4711);
  EXPECT_EQ(topology.top().hosts(), 32);
  EXPECT_EQ(topology.top().remote_peers().size(), 32);
  EXPECT_EQ(topology.top().local_ranks().size(), 32 * 8);
  EXPECT_EQ(link_message_bytes(topology, Memory::host, true, {}), 64 + 4096);
  EXPECT_EQ(link_message_bytes(topology, Memory::device, true, {}), 64 + 4096);
  const Formulas each(8, 32, 32, 32 << 20, 4096);
  EXPECT_EQ(each.peers, 62);
  EXPECT_GE(each.bytes / each.messages, 32 << 10);
  EXPECT_LE(8 * each.bytes / (64 << 20), 1.05 * 3 * 1023 / 1024);
}

TEST(Scale, HostsThatAreLeftOverDoNotTalkToMostOthers) {
  for (const int count : {33, 100, 993, 1008, 1039}) {
    const detail::Topology topology = topology_of(count, 2, 2 * count - 1);
    const std::size_t in_group = topology.top().local_ranks().size() / 2;
    EXPECT_LE(in_group + topology.top().remote_peers().size(), 4 * std::sqrt(count)) << count;
  }
}

TEST(Scale, MessagesShrinkSoThatScratchStaysBounded) {
  for (const auto& [count, kib, mib] :
       {std::tuple{2, 256, 36}, {32, 32, 36}, {64, 16, 36}, {256, 4, 36}, {1024, 4, 144}}) {
    const std::size_t message = link_message_bytes(topology_of(count, 8), Memory::host, true, {});
    EXPECT_EQ(message, 64 + (kib << 10));
    EXPECT_LE(message * (9 + 3 * 8) * count, mib << 20);
  }
}

}  // namespace
}  // namespace mpx::test
