#pragma once

#include <array>
#include <vector>

#include "mailbox.hpp"
#include "payload.hpp"

namespace mpx::detail {

// Direct exchange: slices go to their owners and are reduced there, and are gathered from them.
// An allreduce runs both phases, a reduce_scatter the first, and an allgather the second. The
// stages work on different rounds, so that a rank seldom waits for a parcel.
class Direct {
 public:
  // With `relay`, a broadcast is spread over all ranks first, so the root sends each byte once.
  Direct(Payload& payload, Mailbox& mailbox, bool relay);

  void run();

  // Gives every rank the status of all, in one round.
  void share_status();

 private:
  bool plan(std::size_t round);
  void contribute(std::size_t round);
  void produce(std::size_t round);
  void collect(std::size_t round);

  [[nodiscard]] bool contributes(int rank) const;
  std::vector<Chunk>& chunks(std::size_t round) { return rounds_[round % Mailbox::kDepth]; }

  Payload& payload_;
  const Call& call_;
  Mailbox& mailbox_;
  bool relay_;

  bool reduce_phase_ = false;
  bool gather_phase_ = false;
  Form result_form_ = nullptr;
  // These are by rank.
  std::vector<Cursor> cursors_;
  std::array<std::vector<Chunk>, Mailbox::kDepth> rounds_;
  std::vector<std::size_t> outgoing_;
  std::vector<std::size_t> incoming_;
  std::vector<const std::byte*> parcels_;
};

}  // namespace mpx::detail
