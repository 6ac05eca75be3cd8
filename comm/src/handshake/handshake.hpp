#pragma once

#include "comm/withdrawal.hpp"

namespace mpx::detail {

// What each rank says of the call that it is about to make.
struct Header {
  // Why the call cannot run, as bits.
  static constexpr std::uint32_t kDisputed = 1;   // Arguments differ, or an agreement has a fault.
  static constexpr std::uint32_t kInvalid = 2;    // Some rank's arguments are invalid.
  static constexpr std::uint32_t kOutOfStep = 4;  // The ranks are in different operations.

  Withdrawal withdrawal = {};
  std::uint64_t operation = 0;  // The hash of an agreement's, if there is one.
  std::uint64_t arguments = 0;  // The hash of the fingerprint.
  std::uint32_t objections = 0;
  std::uint16_t changes = 0;    // As in an Agreement.
  std::uint16_t found_inf = 0;  // For share_flag().

  void merge(const Header& other) {
    withdrawal.merge(other.withdrawal);
    objections |= other.objections | (arguments == other.arguments ? 0 : kDisputed) |
                  (operation == other.operation ? 0 : kOutOfStep);
    changes |= other.changes;
    found_inf |= other.found_inf;
  }
  [[nodiscard]] bool is_clear() const {
    return objections == 0 && changes == 0 && withdrawal.rank_plus_one == 0;
  }
};

// Ends a call whose handshake, put off until its first messages, has not come out clear.
struct Stopped : std::exception {
  explicit Stopped(const Header& all) : merged(all) {}
  Header merged;
};

// The exchange that opens every call. Its messages match whatever the arguments, so ranks that
// disagree do not hang. They have room for data, which is then called eager.
class Handshake {
 public:
  virtual ~Handshake() = default;

  // Returns all ranks' headers merged.
  virtual Header exchange(const Header& header) = 0;

  // The same, for an algorithm whose first messages between hosts are a round in the channel of its
  // peers. It may return a clear header early, and finish in that round's publish().
  virtual Header open(const Header& header) { return exchange(header); }

  // At the end of a call. Returns whether any rank's flag is set.
  virtual bool share_flag(bool found_inf) {
    return exchange({.found_inf = found_inf}).found_inf != 0;
  }

  // Withdraws from the next exchange. Returns false if that is not over the transport.
  virtual bool withdraw(std::chrono::nanoseconds /*timeout*/) noexcept { return false; }
};

}  // namespace mpx::detail
