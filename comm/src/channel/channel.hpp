#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "mpx/buffer.hpp"

namespace mpx::detail {

enum class Phase : std::uint8_t {
  reduce,  // Each rank has a message for each owner.
  gather,  // Each owner has one message for all ranks.
};

// Lends the slots through which messages pass between ranks. In each round of a phase, every rank
// takes and fills its slots, publishes them, views its peers', and releases those. A rank has at
// most kDepth rounds open.
class Channel {
 public:
  static constexpr std::size_t kDepth = 3;

  virtual ~Channel() = default;

  // Starts a call, whose rounds count from 0. All ranks have finished the call before. With
  // `overwrite`, both phases run and lay their messages out alike, so that a result may be written
  // over a message that it is made from.
  virtual void begin(bool overwrite, Stream stream) = 0;

  // The slot for `owner`, which in the gather phase is this rank. A rank can view its own too.
  virtual std::byte* take(Phase phase, std::size_t round, int owner) = 0;

  // Whether the elements of a message of one piece can stay in the caller's buffer.
  [[nodiscard]] virtual bool can_bypass(Phase /*phase*/, std::size_t /*round*/) const {
    return false;
  }
  // Gives the address of such elements for the next publish(): those for `owner`, or in the gather
  // phase its results. Only the message's first cache line is then in the slot.
  virtual void bypass(int /*owner*/, std::byte* /*elements*/) {}

  // Whether the next publish() ends the call's handshake. It may then throw Stopped, so no output
  // is written before it.
  [[nodiscard]] virtual bool carries_handshake() const { return false; }

  // For each rank, the bytes that go to it and that come from it. This rank's entries are ignored.
  virtual void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
                       std::span<const std::size_t> incoming) = 0;

  // Waits for a peer's message. It stays valid until the round is released.
  virtual const std::byte* view(Phase phase, std::size_t round, int peer) = 0;

  virtual void release(Phase phase, std::size_t round) = 0;
};

}  // namespace mpx::detail
