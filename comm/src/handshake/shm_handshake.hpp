#pragma once

#include <vector>

#include "handshake/handshake.hpp"
#include "message/payload.hpp"
#include "shm/arena.hpp"

namespace mpx::detail {

// The handshake in shared memory. Each rank posts a notice, with its header and its part of a
// rider, and reads everyone's. Two notices a rank suffice: it writes the one for exchange k + 2
// only after it has seen every peer's for k + 1, which they posted after reading those for k.
class ShmHandshake final : public Handshake {
 public:
  ShmHandshake(Arena& arena, Payload& payload, std::uint64_t first_sequence);

  bool board() override;
  Header exchange(const Header& header, bool riding) override;

 private:
  struct Notice {
    Counter sequence;
    Header header;
  };
  static_assert(sizeof(Notice) <= kLine);

  [[nodiscard]] const Chunk& chunk_of(int rank) const {
    return chunks_[call_.reduces() ? 0 : rank];
  }
  void finish_rider();

  Arena& arena_;
  Payload& payload_;
  const Call& call_;
  std::uint64_t sequence_;
  Form form_ = nullptr;
  std::vector<Chunk> chunks_;  // By owner. A reduction uses the first alone.
  std::vector<Contribution> messages_;
};

}  // namespace mpx::detail
