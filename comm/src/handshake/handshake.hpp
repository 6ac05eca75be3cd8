#pragma once

#include "comm/withdrawal.hpp"
#include "handshake/signature.hpp"

namespace mpx::detail {

struct Header {
  Withdrawal withdrawal = {};
  Signature::Hash hash = {};
  std::uint32_t refused = 0;    // Some rank's arguments are invalid, or differ.
  std::uint32_t found_inf = 0;  // For the exchange that ends a reduce_scatter.

  void merge(const Header& other) {
    withdrawal.merge(other.withdrawal);
    refused |= other.refused | (hash == other.hash ? 0U : 1U);
    found_inf |= other.found_inf;
  }
};

// The exchange that opens every call. Its messages have one size whatever the arguments, so ranks
// that disagree still match. A small call in host memory rides along, and needs nothing more.
class Handshake {
 public:
  virtual ~Handshake() = default;

  // Plans the current call as a rider. Returns whether it fits.
  virtual bool board() = 0;

  // Returns all ranks' headers merged. If `riding`, and nothing was refused, the call is complete.
  virtual Header exchange(const Header& header, bool riding) = 0;

  // For a withdrawal from the next exchange. Empty if that is not over the transport.
  [[nodiscard]] virtual std::span<std::byte> withdrawal_memory() const { return {}; }
};

}  // namespace mpx::detail
