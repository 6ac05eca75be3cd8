// A sum of magnitudes or squares that does not depend on how the elements are shared out. Each
// block is summed in fp64, in a fixed order, and the blocks' sums are added as integers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "reduce/shared.hpp"

namespace mpx::detail {

// Shards are cut only between blocks. Element i of a block goes to partial sum i % 16, and those
// are then added pairwise.
inline constexpr std::size_t kNormBlock = 128;

// Digit d has the unit 2^(32 d - 298), the lowest being the least square of a float. It has room
// for the carries of 2^32 blocks. The last two count blocks of inf and of NaN.
struct ExactSum {
  static constexpr int kLeastExponent = -298;
  static constexpr unsigned kInf = 18;
  static constexpr unsigned kNan = 19;
  static constexpr unsigned kDigits = 20;

  // What a block's sum adds to one digit.
  static MPX_SHARED std::uint64_t digit_of(double sum, unsigned digit) {
    const auto bits = __builtin_bit_cast(std::uint64_t, sum);
    const auto exponent = static_cast<int>(bits >> 52 & 0x7FF);
    const std::uint64_t fraction = bits & ((std::uint64_t{1} << 52) - 1);
    if (exponent == 0x7FF) return digit == (fraction == 0 ? kInf : kNan) ? 1 : 0;
    const int up = exponent - 1075 - kLeastExponent - 32 * static_cast<int>(digit);
    if (up >= 32 || up <= -53) return 0;
    const std::uint64_t whole = fraction | std::uint64_t{1} << 52;
    return (up >= 0 ? whole << up : whole >> -up) & 0xFFFFFFFF;
  }

  // The total of `count` exact sums, where digit(i, d) is digit d of sum i.
  template <class Digit>
  static MPX_SHARED double total(std::size_t count, const Digit& digit) {
    double sum = 0;
    std::uint64_t carry = 0;
    for (unsigned d = 0; d < kDigits; ++d) {
      std::uint64_t low = carry;
      carry = 0;
      for (std::size_t i = 0; i < count; ++i) {
        const std::uint64_t own = digit(i, d);
        if (d >= kInf && own != 0) sum = d == kInf ? INFINITY : NAN;
        low += own & 0xFFFFFFFF;
        carry += own >> 32;
      }
      carry += low >> 32;
      sum += std::ldexp(static_cast<double>(low & 0xFFFFFFFF),
                        kLeastExponent + 32 * static_cast<int>(d));
    }
    return sum;
  }

  std::array<std::uint64_t, kDigits> digits = {};
};

}  // namespace mpx::detail
