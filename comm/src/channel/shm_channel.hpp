#pragma once

#include <algorithm>
#include <vector>

#include "channel/channel.hpp"
#include "shm/arena.hpp"

namespace mpx::detail {

// A channel that lends the arena's slots in place.
//
// A slot's next writer is always its last reader. That rank has the cache lines already, so they
// cross between cores once for each message, where a fixed writer would fetch them back first. So
// an owner writes its result over the message from the next rank, where it may. Otherwise the slots
// change hands on each lap of kDepth rounds.
class ShmChannel final : public Channel {
 public:
  // `own` is kDepth slots for what this rank contributes to itself, or null if it never does.
  ShmChannel(Arena& arena, std::uint64_t first_round, std::byte* own)
      : arena_(arena),
        rank_(arena.index()),
        size_(arena.size()),
        base_(first_round),
        end_(first_round),
        seen_(size_),
        own_(own) {}

  // Each call starts a lap, so short ones all use the same slots, which are in the cache.
  void begin(bool overwrite, Stream /*stream*/) override {
    overwrite_ = overwrite;
    base_ = round_up(end_, kDepth);
  }

  // Whoever could read the slot a lap ago must have released it. Earlier calls are over.
  std::byte* take(Phase phase, std::size_t round, int owner) override {
    if (phase == Phase::reduce && owner == rank_) return contribution(round, rank_, rank_);
    const bool reused = round >= kDepth;
    if (reused && phase == Phase::reduce) await(released, Phase::reduce, round - kDepth, owner);
    const bool held_result =
        overwrite_ ? phase == Phase::reduce && next(owner) == rank_ : phase == Phase::gather;
    for (int peer = 0; reused && held_result && peer < size_; ++peer) {
      if (peer != rank_ && peer != owner) await(released, Phase::gather, round - kDepth, peer);
    }
    return phase == Phase::reduce ? contribution(round, rank_, owner) : result(round, owner);
  }

  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> /*incoming*/) override {
    end_ = std::max(end_, base_ + round + 1);
    arena_.progress(rank_)[counter(published, phase)].store(base_ + round + 1,
                                                            std::memory_order_release);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && outgoing[peer] != 0)
        count(arena_.link().counters().within_host, 1, outgoing[peer]);
    }
  }

  const std::byte* view(Phase phase, std::size_t round, int peer) override {
    await(published, phase, round, peer);
    const std::byte* message =
        phase == Phase::reduce ? contribution(round, peer, rank_) : result(round, peer);
    prefetch(message);
    return message;
  }

  void release(Phase phase, std::size_t round) override {
    arena_.progress(rank_)[counter(released, phase)].store(base_ + round + 1,
                                                           std::memory_order_release);
  }

 private:
  enum Event : std::size_t { published = 0, released = 2 };
  static std::size_t counter(Event event, Phase phase) {
    return event + static_cast<std::size_t>(phase);
  }

  [[nodiscard]] int next(int rank) const { return rank + 1 < size_ ? rank + 1 : 0; }
  [[nodiscard]] std::byte* contribution(std::size_t round, int from, int owner) const {
    const std::uint64_t total = base_ + round;
    if (from == owner) return own_ + total % kDepth * arena_.slot_bytes();
    const bool swapped = !overwrite_ && total / kDepth % 2 == 1;
    return swapped ? arena_.slot(owner, from, total % kDepth)
                   : arena_.slot(from, owner, total % kDepth);
  }

  [[nodiscard]] std::byte* result(std::size_t round, int owner) const {
    if (overwrite_) return contribution(round, next(owner), owner);
    const std::uint64_t total = base_ + round;
    const auto turn = static_cast<int>((owner + total / kDepth) % size_);
    return arena_.slot(turn, turn, total % kDepth);
  }

  void await(Event event, Phase phase, std::size_t round, int peer) {
    const std::size_t wanted = counter(event, phase);
    arena_.wait(peer, [&](int rank) {
      auto& seen = seen_[rank];
      if (seen[wanted] > base_ + round) return true;
      const Arena::Progress& progress = arena_.progress(rank);
      for (std::size_t i = 0; i < seen.size(); ++i)
        seen[i] = progress[i].load(std::memory_order_acquire);
      return seen[wanted] > base_ + round;
    });
  }

  Arena& arena_;
  int rank_;
  int size_;
  bool overwrite_ = false;
  std::uint64_t base_;  // The rounds before this call. Every rank counts the same.
  std::uint64_t end_;   // The rounds so far.
  // Each peer's counters as last read. Reading them again would take their line from the peer.
  std::vector<std::array<std::uint64_t, 4>> seen_;
  std::byte* own_;
};

}  // namespace mpx::detail
