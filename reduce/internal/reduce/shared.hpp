// Scalar arithmetic that the host and a kernel both run, with the same bits. It uses only the
// operations that IEEE 754 rounds correctly, since the two C libraries differ in all others.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define MPX_SHARED __host__ __device__ __forceinline__
#else
#define MPX_SHARED inline
#endif

namespace mpx::detail {

// A number with twice the digits of a double: `high`, and what rounding to it has left.
struct DoubleDouble {
  double high = 1;
  double low = 0;

  MPX_SHARED DoubleDouble operator*(const DoubleDouble& other) const {
    const double product = high * other.high;
    const double rest =
        std::fma(high, other.high, -product) + (high * other.low + low * other.high);
    const double sum = product + rest;
    return {sum, rest - (sum - product)};
  }
};

// For a base from 0 to 1. It is correctly rounded, but for near ties and subnormal results.
MPX_SHARED double whole_power(double base, std::uint64_t exponent) {
  DoubleDouble result;
  for (DoubleDouble square = {base}; exponent != 0; exponent /= 2, square = square * square) {
    if (exponent % 2 != 0) result = result * square;
  }
  return result.high;
}

// For a base of 0 or more, and a finite exponent above 0. It has 40 correct bits or more.
MPX_SHARED double real_power(double base, double exponent) {
  if (base == 0 || base == 1 || exponent == 1 || !std::isfinite(base)) return base;
  constexpr double kLn2 = 0x1.62e42fefa39efp-1;
  constexpr double kBeyondRange = 2200;
  int twos = 0;
  double fraction = std::frexp(base, &twos);
  if (fraction < 0.75) {
    fraction *= 2;
    --twos;
  }
  // The logarithm is 2 atanh(z), and the exponential a Taylor series.
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;
  for (int odd = 25; odd > 0; odd -= 2) series = series * (z * z) + 1.0 / odd;
  const double log2 =
      std::fmin(std::fmax(exponent * (twos + 2 * z * series / kLn2), -kBeyondRange), kBeyondRange);
  const double whole = std::floor(log2 + 0.5);
  double exponential = 1;
  for (int term = 14; term > 0; --term)
    exponential = 1 + exponential * ((log2 - whole) * kLn2) / term;
  return std::ldexp(exponential, static_cast<int>(whole));
}

}  // namespace mpx::detail
