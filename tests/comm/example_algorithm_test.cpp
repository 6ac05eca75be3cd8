// A whole algorithm to copy from, and how to check one before the selector ever chooses it.
#include "algorithms/selector.hpp"
#include "oracle/suite.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::detail {
namespace {

// Each rank sends its whole input to every other, a chunk at a time, and sums all inputs itself.
class AllToAll final : public CollectiveAlgorithm {
 public:
  explicit AllToAll(Resources& resources)
      : resources_(resources),
        inputs_(resources.topology.size()),
        room_(message_capacity(/*budget=*/256 << 10, inputs_.size(), resources.message_bytes)),
        messages_(resources.link.allocate(inputs_.size() * room_)) {}

  std::optional<Cost> cost(const Call& call) override {
    if (call.collective != Collective::allreduce || call.lossy()) return std::nullopt;
    return (call.size - 1) * (call.bytes(Encoding::input) + resources_.tuning.message_cost_bytes);
  }

  void reserve(const Call& call) override { reserve_chunks({&chunk_, 1}, call, room_); }

  Outcome run(const Call& call) override {
    Payload payload(call, resources_.workspace);
    Link& link = resources_.link;
    std::byte* const own = messages_ + call.rank * room_;
    for (Chunker chunker(call, Cut::whole, call.rank, only(Encoding::input)); !chunker.done();) {
      chunker.next(room_, chunk_);
      const std::size_t bytes = message_bytes(chunk_, Encoding::input);
      payload.pack(chunk_, own);
      for (int peer = 0; peer < call.size; ++peer) {
        inputs_[peer].message = messages_ + peer * room_;
        if (peer == call.rank) continue;
        link.send(peer, own, bytes);
        link.receive(peer, messages_ + peer * room_, bytes);
      }
      link.post_and_wait(call.stream);
      payload.reduce(chunk_, inputs_, nullptr);
    }
    return {};
  }

 private:
  Resources& resources_;
  std::vector<Contribution> inputs_;  // In rank order, which gives the contract's tree.
  std::size_t room_;
  std::byte* messages_;
  Chunk chunk_;
};

// It has no connect() for a device, and puts all peers in one batch.
std::unique_ptr<CollectiveAlgorithm> make_all_to_all(Resources& resources) {
  if (resources.memory == Memory::device || resources.topology.size() > resources.link.window())
    return nullptr;
  return std::make_unique<AllToAll>(resources);
}

constexpr Listing kAllToAll{"all-to-all", make_all_to_all};

}  // namespace
}  // namespace mpx::detail

namespace mpx::test {
namespace {

TEST(ExampleAlgorithm, GivesTheContractsBitsOnEveryTopology) {
  for (const Mode& mode : all_modes()) {
    for (const int ranks : {1, 2, 7}) {
      const oracle::Case subject{oracle::Collective::allreduce, DType::bf16, DType::fp32};
      expect_all_right({.size = ranks, .mode = mode, .trial = &detail::kAllToAll},
                       oracle::suite(subject, ranks, /*seed=*/1, 1 << 16));
    }
  }
}

TEST(ExampleAlgorithm, OnOneRankAloneIsAnErrorOnAll) {
  World{2, kSeveralHosts}.run_unconnected([](int rank, detail::Parts parts) {
    if (rank == 0) parts.trial = &detail::kAllToAll;
    const Communicator comm = detail::assemble(parts, {});
    std::vector<float> values(1 << 18);
    EXPECT_THAT(
        error_of(ErrorCode::mismatch,
                 [&] {
                   comm.allreduce(Buffer{values.data(), values.size(), DType::fp32});
                 }),
        testing::HasSubstr("selected differs: rank 0 has all-to-all, rank 1 has direct exchange"));
  });
}

}  // namespace
}  // namespace mpx::test
