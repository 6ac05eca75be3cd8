// One-shot, for a small call among ranks that all share memory.
//
// Each rank leaves its whole input beside its header, so the handshake is the only exchange. Every
// rank then sums all n inputs itself, in rank order, or in an allgather copies them.
//
// One hop, in which a rank reads n - 1 times the buffer.
#include "algorithms/algorithm.hpp"
#include "handshake/shm_handshake.hpp"

namespace mpx::detail {
namespace {

class OneShot final : public CollectiveAlgorithm {
 public:
  OneShot(Resources& resources, ShmHandshake& handshake)
      : resources_(resources),
        handshake_(handshake),
        chunks_(resources.topology.size()),
        inputs_(chunks_.size()) {}

  std::optional<Cost> cost(const Call& call) override {
    if (call.lossy()) return std::nullopt;
    for (int owner = 0; owner < (call.reduces() ? 1 : call.size); ++owner) {
      Chunker chunker(call, call.reduces() ? Cut::whole : Cut::slices, owner, only(encoding(call)));
      chunker.next(handshake_.eager_bytes(), chunks_[owner]);
      if (!chunker.done()) return std::nullopt;
    }
    return 0;
  }

  Header start(const Call& call, Handshake& /*handshake*/, const Header& header) override {
    const auto bytes_from = [&](int rank) {
      return message_bytes(chunks_[call.reduces() ? 0 : rank], encoding(call));
    };
    Payload payload(call, resources_.workspace);
    std::byte* const message = handshake_.eager_message(call.rank);
    call.reduces() ? payload.pack(chunks_[0], message)
                   : payload.share(chunks_[call.rank], message, /*to_output=*/false);
    resources_.link.counters().within_host.bytes += (call.size - 1) * bytes_from(call.rank);
    return handshake_.exchange(header, [&](int peer) {
      inputs_[peer].message = handshake_.eager_message(peer);
      return std::span(inputs_[peer].message, bytes_from(peer));
    });
  }

  // It takes its own part from its input, since the peers are pulling in its message's lines.
  Outcome run(const Call& call) override {
    Payload payload(call, resources_.workspace);
    if (call.reduces()) {
      payload.reduce(chunks_[0], inputs_, nullptr);
      return {};
    }
    payload.share(chunks_[call.rank], nullptr, /*to_output=*/true);
    for (int owner = 0; owner < call.size; ++owner) {
      if (owner != call.rank)
        payload.unpack(chunks_[owner], inputs_[owner].message, encoding(call));
    }
    return {};
  }

 private:
  static Encoding encoding(const Call& call) {
    return call.reduces() ? Encoding::input : Encoding::narrower;
  }

  Resources& resources_;
  ShmHandshake& handshake_;
  std::vector<Chunk> chunks_;  // By rank. In a reduction the first is everyone's.
  std::vector<Contribution> inputs_;
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_one_shot(Resources& resources) {
  auto* const handshake = dynamic_cast<ShmHandshake*>(resources.handshake);
  return handshake != nullptr ? std::make_unique<OneShot>(resources, *handshake) : nullptr;
}

}  // namespace mpx::detail
