// The two phases run over any group of ranks, whose inputs may be partial sums. So they nest.
#include "direct.hpp"
#include "oracle/problem.hpp"
#include "support/elements.hpp"
#include "support/world.hpp"
#include "transport_mailbox.hpp"

namespace mpx::test {
namespace {

// An allreduce by direct exchange among `members`, if this rank is one.
void allreduce_among(detail::Link& link, const std::vector<int>& members,
                     const std::vector<int>& levels, const ConstBuffer& input,
                     const Buffer& output) {
  const auto place = std::find(members.begin(), members.end(), link.roster().rank);
  if (place == members.end()) return;
  detail::Call call(static_cast<int>(place - members.begin()), static_cast<int>(members.size()));
  call.assign({.collective = detail::Collective::allreduce,
               .inputs = std::span(&input, 1),
               .outputs = std::span(&output, 1)});
  if (!levels.empty()) call.levels = levels;
  detail::StatusData status;
  detail::Payload payload(call, link.kernels(), &status, detail::Tuning().streaming_bytes);
  detail::TransportMailbox mailbox(link, members, 1024, detail::Tuning().transport_budget);
  detail::Direct(payload, mailbox, false).run();
}

TEST(Groups, SubtreesOfMixedSizesAddUpToTheContractsTree) {
  constexpr std::size_t kCount = 5000;
  World{12}.run_unconnected([](int rank, const detail::Parts& parts) {
    const detail::Roster roster{rank, 12, std::chrono::minutes(2), {}};
    detail::Link link(parts.host, detail::host_kernels(), roster);
    oracle::Data data({.ranks = 12},
                      {.count = kCount, .in = DType::bf16, .pattern = oracle::Pattern::ordered});
    Elements input(DType::bf16, kCount);
    for (std::size_t i = 0; i < kCount; ++i) input.set(i, data.input(rank, i));

    Elements sum(DType::fp32, kCount);
    for (const std::vector<int>& subtree :
         {std::vector{0, 1, 2, 3}, {4, 5}, {6, 7}, {8, 9, 10, 11}}) {
      allreduce_among(link, subtree, {}, input.buffer(), sum.buffer());
    }
    allreduce_among(link, {3, 4, 7, 8}, {2, 1, 1, 2}, sum.buffer(), sum.buffer());
    if (rank != 3 && rank != 4 && rank != 7 && rank != 8) return;
    for (std::size_t i = 0; i < kCount; ++i) ASSERT_EQ(sum[i], data.expected(i).code) << i;
  });
}

}  // namespace
}  // namespace mpx::test
