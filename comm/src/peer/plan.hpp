#pragma once

#include "engine/call.hpp"
#include "peer/launch.hpp"

namespace mpx::detail {

// A call on the exact wire, cut into launches of the peer kernel. All ranks cut it alike.
class PeerPlan {
 public:
  // An allreduce or a broadcast of up to `one_shot_bytes` is a one-shot.
  PeerPlan(const Call& call, const PeerShape& shape, std::size_t one_shot_bytes);

  // Writes the next launch's work to `launch`, and returns whether it is the last. There is one
  // even if the call is empty.
  bool next(PeerLaunch& launch);

  // Of the elements that this rank sends.
  [[nodiscard]] std::size_t bytes_sent() const;

 private:
  enum class Owners : std::uint8_t {
    all,      // Each piece is every rank's.
    in_turn,  // The pieces are assigned round-robin.
    equal,    // A job is a buffer, of which each rank has an equal slice.
    listed,   // A job is one rank's slice.
  };
  struct Slice {
    const Segment* segment;
    int owner;
  };

  static Owners owners_of(const Call& call, std::size_t one_shot_bytes);
  [[nodiscard]] std::uint32_t choose_piece(const PeerShape& shape) const;
  [[nodiscard]] Range range_of(const Slice& slice) const;
  [[nodiscard]] PeerJob job_of(const Slice& slice) const;
  // The next that has elements. Its segment is null at the end.
  Slice peek();
  void describe(PeerLaunch& launch) const;

  const Call& call_;
  Owners owners_;
  std::uint32_t piece_elements_;
  std::size_t cursor_ = 0;  // Among the slices.
};

}  // namespace mpx::detail
