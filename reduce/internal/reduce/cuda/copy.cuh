// A copy of any alignment, by a group of threads.
#pragma once

#include <array>
#include <cstddef>

#include "reduce/cuda/lane.cuh"

namespace mpx::detail::gpu {

struct Copy {
  const std::byte* from;
  std::byte* to;
  std::byte* also_to;  // May be null.
  unsigned bytes;
};

// Copies the whole units from byte `begin` on, and returns where they end.
template <class Unit, unsigned kInFlight>
MPX_LANE unsigned copy_units(const Copy& copy, unsigned begin, unsigned thread, unsigned threads) {
  const unsigned units = (copy.bytes - begin) / unsigned{sizeof(Unit)};
  const auto* const from = reinterpret_cast<const Unit*>(copy.from + begin);
#pragma unroll 1
  for (unsigned first = thread; first < units; first += kInFlight * threads) {
    std::array<Unit, kInFlight> held = {};
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      if (first + i * threads < units) held[i] = __ldcs(from + first + i * threads);
    }
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      const unsigned at = first + i * threads;
      if (at >= units) break;
      __stcs(reinterpret_cast<Unit*>(copy.to + begin) + at, held[i]);
      if (copy.also_to != nullptr)
        __stcs(reinterpret_cast<Unit*>(copy.also_to + begin) + at, held[i]);
    }
  }
  return begin + units * unsigned{sizeof(Unit)};
}

// This is `thread` of `threads`, and has kInFlight loads on their way at a time.
template <unsigned kInFlight>
MPX_LANE void copy_bytes(const Copy& copy, unsigned thread, unsigned threads) {
  const std::uintptr_t all = reinterpret_cast<std::uintptr_t>(copy.from) |
                             reinterpret_cast<std::uintptr_t>(copy.to) |
                             reinterpret_cast<std::uintptr_t>(copy.also_to);
  unsigned done = 0;
  if (all % 16 == 0) {
    done = copy_units<uint4, kInFlight>(copy, 0, thread, threads);
  } else if (all % 4 == 0) {
    done = copy_units<std::uint32_t, kInFlight>(copy, 0, thread, threads);
  } else if (all % 2 == 0) {
    done = copy_units<std::uint16_t, kInFlight>(copy, 0, thread, threads);
  }
  if (done != copy.bytes) copy_units<std::uint8_t, kInFlight>(copy, done, thread, threads);
}

}  // namespace mpx::detail::gpu
