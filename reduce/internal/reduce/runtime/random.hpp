#pragma once

#include <cstdint>
#include <random>

namespace mpx::detail {

// For names that must not repeat. No result depends on them.
inline std::uint64_t random_bits() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

}  // namespace mpx::detail
