// What the tests of lossy wires share.
#pragma once

#include <array>
#include <cmath>
#include <random>

#include "support/elements.hpp"
#include "support/world.hpp"

namespace mpx::test {

inline constexpr std::array kLossyWires = {Wire::bf16, Wire::fp16, Wire::mxfp8, Wire::fp8,
                                           Wire::int8};
inline constexpr Mode kPairs{"hosts_of_2", Algorithm::automatic, hosts_of<2>};

inline std::string wire_name(const testing::TestParamInfo<Wire>& instance) {
  return std::string(to_string(instance.param));
}

inline Values normal(std::size_t count, std::uint64_t seed, float deviation = 1) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> distribution(0, 1);
  Values values(count);
  for (float& value : values) value = distribution(random) * deviation;
  return values;
}

// In the L2 norm.
template <class Got>
double relative_error(const Got& got, const std::vector<double>& exact) {
  double errors = 0;
  double squares = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    errors += (got[i] - exact[i]) * (got[i] - exact[i]);
    squares += exact[i] * exact[i];
  }
  return std::sqrt(errors / squares);
}

inline void add_to(std::vector<double>& sums, const Values& values, double factor = 1) {
  sums.resize(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) sums[i] += values[i] * factor;
}

}  // namespace mpx::test
