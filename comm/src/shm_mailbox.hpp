#pragma once

#include <vector>

#include "arena.hpp"
#include "mailbox.hpp"

namespace mpx::detail {

// A mailbox that lends the arena's slots in place.
//
// Where it may, an owner writes its result over the parcel from the next rank. It has just read
// those cache lines, so they make one trip to the owner and one back, and none is fetched only to
// be overwritten.
class ShmMailbox final : public Mailbox {
 public:
  ShmMailbox(Arena& arena, std::uint64_t first_round);

  [[nodiscard]] std::size_t slot_bytes() const override { return arena_.slot_bytes(); }
  void begin(bool overwrite, Stream stream) override;
  std::byte* take(Phase phase, std::size_t round, int owner) override;
  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> incoming) override;
  const std::byte* view(Phase phase, std::size_t round, int peer) override;
  void release(Phase phase, std::size_t round) override;

 private:
  using Counters = std::array<Counter, 2> Arena::Progress::*;

  // The rank in whose region an owner's results lie.
  [[nodiscard]] int holder(int owner) const { return overwrite_ ? (owner + 1) % size_ : owner; }
  void advance(Counters counters, Phase phase, std::size_t round);
  void await(Counters counters, Phase phase, std::size_t round, int peer) const;

  Arena& arena_;
  int rank_;
  int size_;
  bool overwrite_ = false;
  std::uint64_t base_;  // The rounds before this call. Every rank counts the same.
  std::uint64_t end_;   // The rounds so far.
};

}  // namespace mpx::detail
