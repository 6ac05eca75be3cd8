// The numbers that the host computes for one step of one parameter.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "reduce/quantizer.hpp"

namespace mpx::detail {

// The bias corrections are folded into `step_size` and `eps`.
struct Coefficients {
  float gradient_factor;  // Clips, and has the sign of `maximize`.
  float decay;
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float step_size;
  float eps;
};

// For each moment, the noise counter of a part's first element.
using NoiseCounters = std::array<std::uint32_t, 2>;

constexpr NoiseCounters advanced(const NoiseCounters& counters, std::size_t elements) {
  const auto distance = static_cast<std::uint32_t>(elements * kNoiseStride);
  return {counters[0] + distance, counters[1] + distance};
}

}  // namespace mpx::detail
