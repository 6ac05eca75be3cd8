#pragma once

#include <algorithm>

#include <vector>

#include "message/message.hpp"

namespace mpx::detail {

// A call cut into rounds, in each of which every owner has a chunk. Every rank plans for every
// owner, so all see the same rounds.
class Rounds {
 public:
  // The latest `stages` rounds can be looked up.
  Rounds(const Call& call, std::size_t stages)
      : call_(call), chunkers_(call.size), chunks_(stages) {
    for (auto& round : chunks_) round.resize(call.size);
  }

  void reserve(std::size_t room) {
    for (auto& round : chunks_) reserve_chunks(round, call_, room);
  }

  void start(Cut cut, const Forms& forms) {
    planned_ = 0;
    for (int owner = 0; owner < call_.size; ++owner)
      chunkers_[owner].start(call_, cut, owner, forms);
  }

  // Adds a round whose messages have at most `room` bytes, unless the call is at its end.
  void plan(std::size_t room) {
    if (std::all_of(chunkers_.begin(), chunkers_.end(), [](const Chunker& c) { return c.done(); }))
      return;
    std::vector<Chunk>& round = chunks_[planned_++ % chunks_.size()];
    for (int owner = 0; owner < call_.size; ++owner) chunkers_[owner].next(room, round[owner]);
  }

  [[nodiscard]] std::size_t planned() const { return planned_; }
  // By owner.
  [[nodiscard]] std::span<const Chunk> chunks(std::size_t round) const {
    return chunks_[round % chunks_.size()];
  }

 private:
  const Call& call_;
  std::size_t planned_ = 0;
  std::vector<Chunker> chunkers_;
  std::vector<std::vector<Chunk>> chunks_;
};

}  // namespace mpx::detail
