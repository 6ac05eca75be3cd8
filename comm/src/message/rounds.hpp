#pragma once

#include <algorithm>
#include <vector>

#include "message/message.hpp"

namespace mpx::detail {

struct Round {
  std::size_t index;
  std::span<const Chunk> chunks;  // By owner.
};

// A call cut into rounds, in each of which every owner has a chunk. Every rank plans for every
// owner, so all see the same rounds.
class Rounds {
 public:
  // A chunk's message has at most `room` bytes.
  Rounds(int ranks, std::size_t stages, std::size_t room)
      : room_(room), chunkers_(ranks), chunks_(stages, std::vector<Chunk>(ranks)) {}

  void reserve(const Call& call) {
    for (auto& round : chunks_) reserve_chunks(round, call, room_);
  }

  // A pipeline: calls stage(round) for each round, with each stage a round behind the one
  // before it. So one round's arithmetic runs beside another's transfer.
  template <class... Stage>
  void run(const Call& call, Cut cut, const Encodings& encodings, const Stage&... stages) {
    for (int owner = 0; owner < call.size; ++owner)
      chunkers_[owner] = {call, cut, owner, encodings};
    std::size_t planned = 0;
    for (std::size_t turn = 0; turn < planned + sizeof...(Stage); ++turn) {
      if (!std::ranges::all_of(chunkers_, &Chunker::done)) {
        std::vector<Chunk>& round = chunks_[planned++ % chunks_.size()];
        for (int owner = 0; owner < call.size; ++owner) chunkers_[owner].next(room_, round[owner]);
      }
      std::size_t lag = 0;
      const auto advance = [&](const auto& stage) {
        if (const std::size_t round = turn - lag; turn >= lag && round < planned)
          stage(Round{round, chunks_[round % chunks_.size()]});
        ++lag;
      };
      (advance(stages), ...);
    }
  }

 private:
  std::size_t room_;
  std::vector<Chunker> chunkers_;
  std::vector<std::vector<Chunk>> chunks_;  // Of the rounds that some stage is in.
};

}  // namespace mpx::detail
