// Recursive doubling, for a small call among many hosts, or over a transport that knows all sizes.
//
// At level l, each aligned group of 2^l ranks trades all that it knows with the group beside it:
//
//   rank       0   1   2   3
//   level 0    +---+   +---+
//   level 1    +-------+
//                  +-------+
//
// In a reduction that is a partial sum in the accumulator's type, so each level is one level of the
// contract's tree. In an allgather or a broadcast it is the messages of the group's ranks, side by
// side. A lossy wire would encode a value at every level, so it never goes this way.
//
// log2(n) hops, in each of which a reduction sends the whole buffer. The handshake has the same
// levels, so the smallest calls travel eagerly, in its messages.
#include <bit>
#include <limits>

#include "algorithms/algorithm.hpp"
#include "handshake/transport_handshake.hpp"

namespace mpx::detail {
namespace {

// As much of a call as one message holds, and what a rank does with it at each level.
class Doubling : public CollectiveAlgorithm {
 protected:
  Doubling(Resources& resources, std::size_t room, std::byte* mine, std::byte* theirs)
      : resources_(resources), room_(room), mine_(mine), theirs_(theirs) {}

  // These plan a round, and return whether it is the last.
  bool first(const Call& call) {
    owners_ = call.reduces() ? 1 : call.size;
    encoding_ = call.reduces() ? Encoding::partial : Encoding::narrower;
    for (int owner = 0; owner < owners_; ++owner)
      chunkers_[owner] = {call, call.reduces() ? Cut::whole : Cut::slices, owner, only(encoding_)};
    return next();
  }
  bool next() {
    bool last = true;
    for (int owner = 0; owner < owners_; ++owner) {
      chunkers_[owner].next(room_ - bounds_[owner], chunks_[owner]);
      bounds_[owner + 1] = bounds_[owner] + message_span(chunks_[owner], encoding_);
      last = last && chunkers_[owner].done();
    }
    return last;
  }
  [[nodiscard]] std::size_t bytes() const { return bounds_[owners_]; }

  void load(const Call& call) {
    Payload payload(call, resources_.workspace);
    call.reduces()
        ? payload.forward(0, chunks_[0], std::array{Contribution()}, encoding_, mine_)
        : payload.share(chunks_[call.rank], mine_ + bounds_[call.rank], /*to_output=*/false);
  }

  void merge(const Call& call, const Level& level) {
    Payload payload(call, resources_.workspace);
    if (call.reduces()) {
      std::array sums = {Contribution{mine_, encoding_}, Contribution{theirs_, encoding_}};
      if (level.theirs.begin < level.mine.begin) std::swap(sums[0], sums[1]);
      return payload.forward(0, chunks_[0], sums, encoding_, mine_);
    }
    const std::span news = part(call, mine_, level.theirs);
    payload.copy(news.data(), part(call, theirs_, level.theirs).data(), news.size());
  }

  void store(const Call& call) {
    Payload payload(call, resources_.workspace);
    if (call.reduces())
      return payload.reduce(chunks_[0], std::array{Contribution{mine_, encoding_}}, nullptr);
    for (int owner = 0; owner < owners_; ++owner)
      payload.unpack(chunks_[owner], mine_ + bounds_[owner], encoding_);
  }

  // The bytes that hold what these ranks know.
  std::span<std::byte> part(const Call& call, std::byte* message, RankRange ranks) const {
    if (call.reduces()) return {message, bytes()};
    return {message + bounds_[ranks.begin], message + bounds_[ranks.end]};
  }

  Resources& resources_;
  std::size_t room_;
  std::byte* mine_;
  std::byte* theirs_;
  Encoding encoding_ = Encoding::partial;
  int owners_ = 0;  // A reduction has one. The rest is by owner.
  std::vector<Chunker> chunkers_ = std::vector<Chunker>(resources_.topology.size());
  std::vector<Chunk> chunks_ = std::vector<Chunk>(chunkers_.size());
  std::vector<std::size_t> bounds_ = std::vector<std::size_t>(chunkers_.size() + 1);
};

class RecursiveDoubling final : public Doubling {
 public:
  RecursiveDoubling(Resources& resources, std::size_t room)
      : Doubling(resources, room, resources.link.allocate(room), resources.link.allocate(room)) {}

  std::optional<Cost> cost(const Call& call) override {
    if (call.lossy() || call.collective == Collective::barrier) return std::nullopt;
    const std::size_t whole = call.bytes(call.reduces() ? Encoding::partial : Encoding::narrower);
    // Rounds do not overlap, so a call of several comes here only by force.
    if (whole > room_) return std::numeric_limits<Cost>::max();
    if (call.memory == Memory::device) return 1;  // At this size only launches count.
    const std::size_t n = call.size;
    const std::size_t levels = std::bit_width(n - 1);
    return (call.collective == Collective::allgather ? whole / n * (n - 1) : whole * levels) +
           levels * resources_.tuning.message_cost_bytes;
  }

  void reserve(const Call& call) override { reserve_chunks(chunks_, call, room_); }

  Outcome run(const Call& call) override {
    const bool single = first(call);
    for (bool last = single;; last = next()) {
      load(call);
      for (const Level& level : levels_) {
        trade(resources_.link, level, part(call, mine_, level.mine),
              part(call, theirs_, level.theirs), call.stream);
        merge(call, level);
      }
      store(call);
      if (last) break;
    }
    // With other numbers of ranks, some get a second message from one peer.
    return {.is_confirmed = single && bytes() <= kUnsplitBytes &&
                            std::has_single_bit(static_cast<unsigned>(call.size))};
  }

  void connect(Stream stream) override {
    if (!resources_.topology.hierarchical()) return;  // All ranks are one team.
    for (const Level& level : levels_)
      trade(resources_.link, level, {mine_, kLine}, {theirs_, kLine}, stream);
  }

 private:
  std::vector<Level> levels_ = butterfly(resources_.topology.rank(), resources_.topology.size());
};

class EagerDoubling final : public Doubling {
 public:
  EagerDoubling(Resources& resources, TransportHandshake& handshake)
      : Doubling(resources, handshake.eager_bytes(), handshake.mine(), handshake.theirs()),
        handshake_(handshake) {}

  std::optional<Cost> cost(const Call& call) override {
    return !call.lossy() && first(call) ? std::optional<Cost>(0) : std::nullopt;
  }

  Header start(const Call& call, Handshake& /*handshake*/, const Header& header) override {
    load(call);
    return handshake_.exchange(header, [&](const Level& level) { merge(call, level); });
  }

  Outcome run(const Call& call) override {
    store(call);
    return {};
  }

 private:
  TransportHandshake& handshake_;
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_recursive_doubling(Resources& resources) {
  if (resources.all_share_memory || resources.gpus != nullptr || resources.handshake_carries_rounds)
    return nullptr;
  const std::size_t bytes = resources.memory == Memory::host
                                ? resources.tuning.doubling_bytes
                                : resources.tuning.device_doubling_bytes;
  return std::make_unique<RecursiveDoubling>(resources, message_capacity(bytes, 1, bytes));
}

std::unique_ptr<CollectiveAlgorithm> make_eager_doubling(Resources& resources) {
  auto* const handshake = dynamic_cast<TransportHandshake*>(resources.handshake);
  return handshake != nullptr ? std::make_unique<EagerDoubling>(resources, *handshake) : nullptr;
}

}  // namespace mpx::detail
