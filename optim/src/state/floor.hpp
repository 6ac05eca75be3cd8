// Counts the weights that stall because their second moment is at the state format's floor.
#pragma once

#include <cstring>

#include "state/optimizer.hpp"

namespace mpx::detail {

// Estimates, in elements.
struct FloorCount {
  float seen = 0;
  float stalled = 0;  // They have a gradient, and their second moment has the least code.
};

// Adds an estimate from a sample of the part. `round` selects the sample. The device must have
// finished its work on the part.
inline void count_floor(const Holding& part, std::size_t round, Kernels& kernels,
                        FloorCount& count) {
  constexpr std::size_t kSample = 4096;
  count.seen += static_cast<float>(part.count);
  const DType type = part.moments[kSecond].format.dtype;
  if (!is_scaled(type) || part.format == StateFormat::adaptive8) return;
  const std::size_t first = round * 61 % std::max<std::size_t>(part.count / kSample, 1) * kSample;
  const Holding sample = part.slice(first, std::min(kSample, part.count));
  const std::size_t size = width(sample.gradient_type);
  std::vector<std::byte> codes(sample.count * width(type));
  std::vector<std::byte> gradients(sample.count * size);
  kernels.download(codes.data(), sample.moments[kSecond].codes, codes.size());
  kernels.download(gradients.data(), sample.gradient, gradients.size());
  const auto word = [](const std::vector<std::byte>& array, std::size_t i, std::size_t bytes) {
    std::uint32_t value = 0;
    std::memcpy(&value, &array[i * bytes], bytes);
    return value << (33 - 8 * bytes) >> (33 - 8 * bytes);  // Without its sign.
  };
  float stalled = 0;
  for (std::size_t i = 0; i < sample.count; ++i) {
    if (word(codes, i, width(type)) == 1 && word(gradients, i, size) != 0) ++stalled;
  }
  count.stalled += stalled / static_cast<float>(sample.count) * static_cast<float>(part.count);
}

}  // namespace mpx::detail
