#pragma once

#include <algorithm>
#include <vector>

namespace mpx::bench {

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Sample by sample.
inline double median_ratio(std::vector<double> numerators,
                           const std::vector<double>& denominators) {
  for (std::size_t i = 0; i < numerators.size(); ++i) numerators[i] /= denominators[i];
  return median(std::move(numerators));
}

}  // namespace mpx::bench
