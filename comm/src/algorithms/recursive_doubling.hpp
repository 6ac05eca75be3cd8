#pragma once

#include <span>
#include <vector>

#include "message/payload.hpp"
#include "topology/butterfly.hpp"
#include "topology/topology.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// Recursive doubling. In a reduction, each level trades a message of partial results, and is one
// level of the tree. In an allgather or broadcast, the owners' messages lie side by side, and each
// level trades those of a group.
//
// run() takes a whole call. The handshake uses the steps, to carry a small call along.
class RecursiveDoubling {
 public:
  RecursiveDoubling(Payload& payload, Link& link, std::size_t message_bytes);

  [[nodiscard]] const std::vector<Level>& levels() const { return levels_; }

  // Whether the call is likely to take less time this way than by direct exchange.
  [[nodiscard]] bool beats_direct(const Topology& topology) const;

  void reserve() { reserve_chunks(chunks_, call_, capacity_); }
  // Returns whether it took one round.
  bool run();
  // Of the longest message in the last round.
  [[nodiscard]] std::size_t round_bytes() const { return bounds_[owners_]; }

  // Gives every rank the flag of all.
  void share_status();

  // Plans the call's first round, and returns whether it is the only one.
  bool start(std::size_t room);
  void load(std::byte* mine);
  void merge(const Level& level, std::byte* mine, const std::byte* theirs);
  void store(const std::byte* mine);

 private:
  bool plan(std::size_t room);
  void run_round();
  [[nodiscard]] std::span<std::byte> part(std::byte* message, RankRange group) const;

  Payload& payload_;
  const Call& call_;
  Link& link_;
  std::vector<Level> levels_;
  std::size_t capacity_;
  std::byte* mine_;
  std::byte* theirs_;

  // These are by owner. A reduction has one.
  std::size_t owners_ = 0;
  std::vector<Chunker> chunkers_;
  std::vector<Chunk> chunks_;
  std::vector<std::size_t> bounds_;
};

}  // namespace mpx::detail
