// The hierarchical algorithm gives the contract's bits however the ranks lie on hosts.
#include "oracle/suite.hpp"
#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

struct Placement {
  const char* name;
  int ranks;
  int (*host_of)(int);

  [[nodiscard]] World world() const {
    return {ranks, {name, Algorithm::two_level, host_of}, tiny_chunks()};
  }
};

std::ostream& operator<<(std::ostream& stream, const Placement& placement) {
  return stream << placement.name;
}

class Layouts : public testing::TestWithParam<Placement> {};
INSTANTIATE_TEST_SUITE_P(Of, Layouts,
                         testing::Values(Placement{"2_hosts_of_4", 8, hosts_of<4>},
                                         Placement{"2_hosts_of_6", 12, hosts_of<6>},
                                         Placement{"hosts_of_4_and_3", 7, hosts_of<4>},
                                         Placement{"5_hosts_of_2", 10, hosts_of<2>},
                                         Placement{"groups_of_4_and_2_hosts_of_2", 12, hosts_of<2>},
                                         Placement{"groups_of_4_and_5_hosts_of_1", 9, own_host},
                                         Placement{"groups_of_4_and_3_hosts_of_3", 21, hosts_of<3>},
                                         Placement{"3_hosts_in_turn", 8, round_robin<3>},
                                         Placement{"1_rank_then_8", 9,
                                                   [](int rank) { return std::min(rank, 1); }}),
                         testing::PrintToStringParamName());

TEST_P(Layouts, RandomProblemsGetTheContractsBits) {
  using oracle::Collective;
  std::vector<oracle::Problem> problems;
  // Subtrees of 8-bit inputs travel as sums or as inputs, by their size and the accumulator's.
  for (const oracle::Case subject : {oracle::Case{Collective::allreduce, DType::bf16},
                                     {Collective::allreduce, DType::e4m3fn},
                                     {Collective::reduce_scatter, DType::fp16, DType::e4m3b15},
                                     {Collective::allgather, DType::fp16},
                                     {Collective::broadcast, DType::e5m2},
                                     {Collective::reduce_scatter, DType::int32}}) {
    std::ranges::copy(oracle::suite(subject, GetParam().ranks, 1, 20'000),
                      std::back_inserter(problems));
  }
  expect_all_right(GetParam().world(), problems);
}

TEST(Groups, ChangeNoBitOfALossyWireOrOfItsResiduals) {
  for (const Placement& placement : {Placement{"", 12, hosts_of<2>}, {"", 11, own_host}}) {
    const auto run = [&](std::size_t ungrouped_hosts) {
      World world = placement.world();
      world.tuning.ungrouped_hosts = ungrouped_hosts;
      std::vector<std::vector<Bytes>> ends(world.size);
      world.run([&](const Communicator& comm) {
        for (const DType accum : {DType::fp32, DType::bf16}) {
          ErrorFeedback feedback;
          for (int step = 0; step < 2; ++step) {
            Elements data = floats(normal(5000, 2 * comm.rank() + step));
            comm.allreduce(data.buffer(),
                           {.accum = accum, .wire = Wire::fp8, .feedback = &feedback});
            ends[comm.rank()].push_back(data.bytes());
          }
          ends[comm.rank()].push_back(bytes_of(feedback.state()));
        }
      });
      return ends;
    };
    EXPECT_TRUE(run(4) == run(100));
  }
}

TEST(ManyTerms, AreSummedInGroupsWithTheSameBits) {
  // Round the hosts in turn, but for the last ten ranks: 66 terms of three sizes.
  const Placement placement{"mixed", 74, [](int rank) { return rank < 64 ? rank % 8 : 8; }};
  expect_all_right(
      placement.world(),
      {{.ranks = placement.ranks,
        .buffers = {{.count = 700, .in = DType::bf16, .pattern = oracle::Pattern::ordered}}}});
}

TEST(ManyTerms, OnALossyWireAreSummedInGroupsToo) {
  // Hosts of 2 ranks and 1 in turn, whose messages do not lie evenly apart.
  const Placement placement{"uneven", 252, [](int rank) { return rank / 3 * 2 + rank % 3 / 2; }};
  expect_all_right(placement.world(), {{.ranks = placement.ranks,
                                        .buffers = {{.count = 200, .in = DType::e4m3fn}},
                                        .op = Op::mean,
                                        .wire = Wire::int8}});
}

TEST(TwoLevel, AnOverflowWithinOneHostIsFlaggedEverywhereThoughNoValueShowsIt) {
  // e4m3b15 has no inf: 1.5 + 1.5 becomes 1.875, and the other host's -1.5 brings that into range.
  World{4, {"", Algorithm::two_level, hosts_of<2>}}.run([](const Communicator& comm) {
    Elements data = floats({std::array{1.5F, 1.5F, -1.5F, 0.0F}[comm.rank()]});
    EXPECT_TRUE(comm.allreduce(data.buffer(), {.accum = DType::e4m3b15}).found_inf());
    EXPECT_EQ(data.values(), Values{0.375F});
  });
}

}  // namespace
}  // namespace mpx::test
