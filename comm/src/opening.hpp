#pragma once

#include <cstdint>

#include "signature.hpp"

namespace mpx::detail {

struct Header {
  static constexpr std::uint64_t kRefused = 1;  // Some rank's arguments are invalid, or differ.
  static constexpr std::uint64_t kFoundInf = 2;
  static constexpr std::uint64_t kUnreadable = 4;  // A cross-process read failed.

  Signature::Hash hash = {};
  std::uint64_t flags = 0;

  void merge(const Header& other) { flags |= other.flags | (hash == other.hash ? 0 : kRefused); }
};

// The exchange that opens every call. Its messages have one size whatever the arguments, so ranks
// that disagree still match. A small call in host memory rides along, and needs nothing more.
class Opening {
 public:
  virtual ~Opening() = default;

  // Plans the current call as a rider. Returns whether it fits.
  virtual bool board() = 0;

  // Returns the flags of all ranks. If `riding`, and nothing was refused, the call is complete.
  virtual std::uint64_t exchange(const Header& header, bool riding) = 0;
};

}  // namespace mpx::detail
