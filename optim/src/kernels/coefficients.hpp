// The numbers of one step of one parameter, which the host or one thread of a device computes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reduce/shared.hpp"

namespace mpx::detail {

// A group's options, with those that it does not set filled in.
struct Hyperparameters {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool amsgrad;
  bool maximize;

  bool operator==(const Hyperparameters&) const = default;
};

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
  // Multiplies a moment on its way to codes with a scale. At 1, rounding can leave a block's amax
  // just below the largest code, and noise then takes it down a code in one of millions of blocks.
  float headroom = 1;

  // A second moment whose root is far below `eps` hardly changes a step.
  [[nodiscard]] constexpr float negligible_second() const { return eps * eps * 0x1p-14F; }

  // For the elements from `first` on.
  [[nodiscard]] constexpr Coefficients from(std::size_t first) const {
    Coefficients moved = *this;
    moved.first_noise = first_noise.from(first);
    moved.second_noise = second_noise.from(first);
    return moved;
  }
};

struct NoiseKey {
  std::uint64_t low;
  std::uint64_t high;
};

// XXH3's 128-bit hash of the step's eight bytes. Its library does not compile for a device.
MPX_SHARED NoiseKey noise_key(std::uint64_t step, std::uint64_t seed) {
  constexpr std::uint64_t kSecret = 0xDB979083E96DD4DE ^ 0x1F67B3B7A4A44072;
  constexpr std::uint64_t kPrime = 0x9E3779B185EBCA87;
  std::uint64_t reversed = 0;
  for (int byte = 0; byte < 4; ++byte) reversed = reversed << 8 | (seed >> 8 * byte & 0xFF);
  const __uint128_t product =
      __uint128_t{step ^ (kSecret + (seed ^ reversed << 32))} * (kPrime + 4 * sizeof step);
  auto low = static_cast<std::uint64_t>(product);
  std::uint64_t high = static_cast<std::uint64_t>(product >> 64) + 2 * low;
  low ^= high >> 3;
  low = (low ^ low >> 35) * 0x9FB21C651E98DF25;
  high = (high ^ high >> 37) * 0x165667919E3779F9;
  return {low ^ low >> 28, high ^ high >> 32};
}

// For a parameter's element 0. `seed` is the hash of its name, so nothing here depends on the ranks
// or on the parameters' order.
MPX_SHARED Coefficients coefficients_of(const Hyperparameters& h, std::uint64_t seed,
                                        std::int64_t step, float clip, float lr_factor) {
  const double lr = h.lr * lr_factor;
  const double first = 1 - whole_power(h.beta1, step);
  const double root = std::sqrt(1 - whole_power(h.beta2, step));
  const NoiseKey key = noise_key(step, seed);
  const auto single = [](double value) { return static_cast<float>(value); };
  const auto noise = [](std::uint64_t bits) {
    return Noise{static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32)};
  };
  return {.beta1 = single(h.beta1),
          .into_first = single((h.maximize ? -clip : clip) * (1 - h.beta1)),
          .beta2 = single(h.beta2),
          .into_second = single(clip * std::sqrt(1 - h.beta2)),
          .decay = single(1 - lr * h.weight_decay),
          .step_size = single(lr / first * root),
          .eps = single(h.eps * root),
          .first_noise = noise(key.low),
          .second_noise = noise(key.high)};
}

}  // namespace mpx::detail
