// The scalar arithmetic that a device shares with the host, against the libraries that it replaces.
#include <gtest/gtest.h>
#include <xxhash.h>

#include <random>

#include "kernels/coefficients.hpp"

namespace mpx::detail {
namespace {

TEST(SharedArithmetic, TheNoiseKeyIsXxh3) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 10000; ++i) {
    const std::uint64_t step = random() >> i % 64;
    const std::uint64_t seed = random();
    const XXH128_hash_t expected = XXH3_128bits_withSeed(&step, sizeof step, seed);
    ASSERT_EQ(noise_key(step, seed).low, expected.low64);
    ASSERT_EQ(noise_key(step, seed).high, expected.high64);
  }
}

TEST(SharedArithmetic, ABiasCorrectionIsWithinARoundingOfTheCLibrarys) {
  for (const double beta : {0.0, 0.5, 0.9, 0.95, 0.999, 1 - 0x1p-40}) {
    for (std::uint64_t step = 1; step < std::uint64_t{1} << 53; step += 1 + step / 500) {
      const double expected = std::pow(beta, static_cast<double>(step));
      ASSERT_NEAR(whole_power(beta, step), expected, expected * 0x1p-52 + 1e-290)
          << beta << " to the " << step;
    }
  }
}

TEST(SharedArithmetic, AnyPowerHasFortyBits) {
  std::mt19937_64 random(2);
  std::uniform_real_distribution<double> between(-1, 1);
  for (int i = 0; i < 100000; ++i) {
    const double exponent = std::exp2(7 * between(random));
    const double base = std::exp2(1000 * between(random) / std::max(exponent, 1.0));
    ASSERT_NEAR(real_power(base, exponent) / std::pow(base, exponent), 1, 0x1p-40);
  }
  EXPECT_EQ(real_power(0.5, 1e300), 0);
  EXPECT_EQ(real_power(2, 1e300), INFINITY);
  EXPECT_EQ(real_power(0, 3), 0);
  EXPECT_TRUE(std::isnan(real_power(NAN, 3)));
}

}  // namespace
}  // namespace mpx::detail
