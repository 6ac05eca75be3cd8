// One-shot, for a small call. Each rank gets the whole input of every other. It then sums all n
// inputs itself, in rank order, or in an allgather copies them.
//
// One hop, in which a rank receives n - 1 times the buffer. Among ranks that all share memory, the
// inputs lie beside the headers, so the handshake is the only exchange. Among a few hosts they
// travel in its messages, and over NCCL they are one group.
#include "algorithms/algorithm.hpp"
#include "handshake/shm_handshake.hpp"

namespace mpx::detail {
namespace {

class OneShot : public CollectiveAlgorithm {
 protected:
  explicit OneShot(Resources& resources)
      : resources_(resources), chunks_(resources.topology.size()), inputs_(chunks_.size()) {}

  // Plans the call, and returns whether each rank's part is one message.
  bool fits(const Call& call, std::size_t room) {
    if (call.lossy()) return false;
    for (int owner = 0; owner < (call.reduces() ? 1 : call.size); ++owner) {
      Chunker chunker(call, call.reduces() ? Cut::whole : Cut::slices, owner, only(encoding(call)));
      chunker.next(room, chunks_[owner]);
      if (!chunker.done()) return false;
    }
    return true;
  }

  [[nodiscard]] std::size_t bytes_from(const Call& call, int rank) const {
    return message_bytes(chunks_[call.reduces() ? 0 : rank], encoding(call));
  }

  void write(const Call& call, std::byte* message) {
    Payload payload(call, resources_.workspace);
    call.reduces() ? payload.pack(chunks_[0], message)
                   : payload.share(chunks_[call.rank], message, /*to_output=*/false);
  }

  // It takes its own part from its input, since the peers are pulling in its message's lines.
  void read(const Call& call) {
    Payload payload(call, resources_.workspace);
    if (call.reduces()) return payload.reduce(chunks_[0], inputs_, nullptr);
    payload.share(chunks_[call.rank], nullptr, /*to_output=*/true);
    for (int owner = 0; owner < call.size; ++owner) {
      if (owner != call.rank)
        payload.unpack(chunks_[owner], inputs_[owner].message, encoding(call));
    }
  }

  static Encoding encoding(const Call& call) {
    return call.reduces() ? Encoding::input : Encoding::narrower;
  }

  Resources& resources_;
  std::vector<Chunk> chunks_;  // By rank. In a reduction the first is everyone's.
  std::vector<Contribution> inputs_;
};

class EagerOneShot final : public OneShot {
 public:
  EagerOneShot(Resources& resources, ShmHandshake& handshake)
      : OneShot(resources), handshake_(handshake) {}

  std::optional<Cost> cost(const Call& call) override {
    return fits(call, handshake_.eager_bytes()) ? std::optional<Cost>(0) : std::nullopt;
  }

  Header start(const Call& call, Handshake& /*handshake*/, const Header& header) override {
    write(call, handshake_.eager_message(call.rank));
    advance(resources_.link.counters().within_host.bytes,
            (call.size - 1) * bytes_from(call, call.rank));
    return handshake_.exchange(header, [&](int peer) {
      inputs_[peer].message = handshake_.eager_message(peer);
      return std::span(inputs_[peer].message, bytes_from(call, peer));
    });
  }

  Outcome run(const Call& call) override {
    read(call);
    return {};
  }

 private:
  ShmHandshake& handshake_;
};

// For reductions, since direct exchange makes the other collectives in one hop already.
class ChannelOneShot final : public OneShot {
 public:
  explicit ChannelOneShot(Resources& resources) : OneShot(resources) {}

  std::optional<Cost> cost(const Call& call) override {
    if (!call.reduces() || call.size == 1 || call.blocks == 0) return std::nullopt;
    const std::size_t sent = call.bytes(Encoding::input) * (call.size - 1);
    const std::size_t most = call.memory == Memory::device ? kMostFromDevice : kMostFromHost;
    if (sent > most || !fits(call, resources_.message_bytes)) return std::nullopt;
    // On a device, only launches and groups count at this size.
    if (call.memory == Memory::device) return 0;
    return sent + (call.size - 1) * resources_.tuning.message_cost_bytes;
  }

  Header start(const Call& call, Handshake& handshake, const Header& header) override {
    return resources_.open(call, handshake, header);
  }

  Outcome run(const Call& call) override {
    Team& team = resources_.peers;
    Channel& channel = *team.channel;
    // The status proves that a short message is not stale.
    const bool confirms =
        call.memory == Memory::device && bytes_from(call, call.rank) <= kUnsplitBytes;
    team.begin(/*overwrite=*/false, call.stream);
    std::byte* const message = channel.take(Phase::gather, 0, team.index);
    write(call, message);
    if (confirms) resources_.workspace.send_status(message, call.stream);
    std::ranges::fill(team.outgoing, bytes_from(call, call.rank));
    channel.publish(Phase::gather, 0, team.outgoing, team.outgoing);
    for (int peer = 0; peer < call.size; ++peer) {
      if (peer == call.rank) continue;
      inputs_[peer].message =
          channel.view(Phase::gather, 0, resources_.topology.index_of_peer(peer));
      if (confirms) resources_.workspace.merge_status(inputs_[peer].message, call.stream);
    }
    read(call);
    channel.release(Phase::gather, 0);
    return {.is_confirmed = confirms};
  }

 private:
  // Of the bytes that a rank sends. A host sums n times as much as in direct exchange.
  static constexpr std::size_t kMostFromDevice = 1 << 20;
  static constexpr std::size_t kMostFromHost = 128 << 10;
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_one_shot(Resources& resources) {
  if (auto* const handshake = dynamic_cast<ShmHandshake*>(resources.handshake))
    return std::make_unique<EagerOneShot>(resources, *handshake);
  const bool pays = resources.memory == Memory::host ? resources.handshake_carries_rounds
                                                     : resources.gpus == nullptr;
  if (!pays || resources.topology.hierarchical()) return nullptr;
  return std::make_unique<ChannelOneShot>(resources);
}

}  // namespace mpx::detail
