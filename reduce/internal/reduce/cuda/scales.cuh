// The scale of the block that a thread's run lies in. A block's threads are neighbours.
#pragma once

#include "reduce/cuda/grid.cuh"
#include "reduce/cuda/values.cuh"

namespace mpx::detail::gpu {

MPX_LANE std::size_t block_at(const BlockFormat& format, std::size_t element) {
  return element >> (__ffs(static_cast<int>(format.block_size)) - 1);
}

MPX_LANE Bits load_scale(const BlockFormat& format, const std::byte* scales, std::size_t element) {
  const std::size_t block = block_at(format, element);
  if (format.scale == BlockScale::amax)
    return __ldcs(reinterpret_cast<const Bits*>(scales) + block);
  return __ldcs(reinterpret_cast<const std::uint8_t*>(scales) + block);
}

MPX_LANE Factors decoding(const BlockFormat& format, Bits scale) {
  return format.scale == BlockScale::amax ? amax_decoding(scale, format.target)
                                          : mx_decoding(scale);
}

// The largest magnitude in the block of this thread's values. All threads call it.
MPX_LANE Bits block_amax(const BlockFormat& format, const Values<kRun>& x) {
  return largest_in_group(largest_magnitude(x), static_cast<unsigned>(format.block_size / kRun));
}

// What is stored for a block.
MPX_LANE Bits scale_for(const BlockFormat& format, Bits amax) {
  if (format.scale == BlockScale::amax) return amax_scale(amax);
  return mx_scale(amax, format.target, format.scale == BlockScale::mx_floor);
}

// Stores the scale, if the run from `first` starts its block, and returns the encoding factors.
MPX_LANE Factors encoding(const BlockFormat& format, Bits amax, std::byte* scales,
                          std::size_t first, int count) {
  const bool stores = count > 0 && (first & (format.block_size - 1)) == 0;
  const std::size_t block = block_at(format, first);
  const Bits scale = scale_for(format, amax);
  if (format.scale == BlockScale::amax) {
    if (stores) __stcs(reinterpret_cast<Bits*>(scales) + block, scale);
    return amax_encoding(amax, format.target);
  }
  if (stores)
    __stcs(reinterpret_cast<std::uint8_t*>(scales) + block, static_cast<std::uint8_t>(scale));
  return mx_encoding(scale, format.target);
}

}  // namespace mpx::detail::gpu
