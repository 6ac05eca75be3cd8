// The numbers that the host computes for one step of one parameter.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mpx::detail {

// Element i is rounded with the noise `start + i * stride`, modulo 2^32. With both drawn afresh for
// each step, that is a universal hash: every element's noise is uniform and independent of its
// past, which keeps rounding unbiased, and two elements' errors are uncorrelated.
struct Noise {
  std::uint32_t start = 0;
  std::uint32_t stride = 0;

  [[nodiscard]] constexpr Noise from(std::size_t first) const {
    return {static_cast<std::uint32_t>(start + first * stride), stride};
  }
};

// With g the gradient before clipping:
//   m = beta1 m + into_first g
//   v = beta2 v + (into_second g)^2
//   w = decay w - step_size m / (sqrt(v) + eps)
// Clipping, `maximize` and the bias corrections are folded in.
struct Coefficients {
  float beta1;
  float into_first;
  float beta2;
  float into_second;
  float decay;
  float step_size;
  float eps;
  Noise first_noise;
  Noise second_noise;  // For its maximum too, so that in bf16 the second moment never passes that.

  // For the elements from `first` on.
  [[nodiscard]] constexpr Coefficients from(std::size_t first) const {
    Coefficients moved = *this;
    moved.first_noise = first_noise.from(first);
    moved.second_noise = second_noise.from(first);
    return moved;
  }
};

}  // namespace mpx::detail
