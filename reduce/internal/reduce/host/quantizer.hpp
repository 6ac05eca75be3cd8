// Block formats inside the library. Here fp32 and bf16 are block formats too, with no scales.
#pragma once

#include <bit>
#include <cstddef>

#include "mpx/blocks.hpp"
#include "reduce/formats.hpp"

namespace mpx::detail {

inline constexpr std::size_t kMxBlock = 32;
inline constexpr std::size_t kLargestBlock = 4096;
inline constexpr DType kInt8 = DType::uint8;

constexpr float largest_code(DType codes) { return codes == kInt8 ? 127 : largest_value(codes); }

// Throws an Error unless it is a size that blocks can have.
void check_block_size(std::size_t block_size);

// Fills in what is implied: the size of MX blocks, and the target. Everything below expects that.
BlockFormat completed(BlockFormat format);

// The blocks of a lossy wire, whose codes are e4m3fn or int8.
inline constexpr std::size_t kWireBlock = 128;
constexpr BlockFormat wire_blocks(DType codes, BlockScale scale) {
  return {codes, scale, scale == BlockScale::amax ? kWireBlock : kMxBlock, largest_code(codes)};
}

constexpr bool is_scaled(DType codes) { return codes != DType::fp32 && codes != DType::bf16; }

// Bytes per scale.
constexpr std::size_t scale_width(const BlockFormat& format) {
  if (!is_scaled(format.dtype)) return 0;
  return format.scale == BlockScale::amax ? sizeof(float) : 1;
}

constexpr std::size_t blocks_in(const BlockFormat& format, std::size_t count) {
  return (count + format.block_size - 1) >> std::countr_zero(format.block_size);
}

constexpr std::size_t scale_bytes(const BlockFormat& format, std::size_t count) {
  return blocks_in(format, count) * scale_width(format);
}

// Elements in a block format, from the start of a block on.
struct Quantized {
  BlockFormat format;
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;

  // `first` starts a block.
  [[nodiscard]] Quantized from(std::size_t first) const {
    return {format, codes + first * width(format.dtype), scales + scale_bytes(format, first)};
  }
};

// These work on host memory, and the caller holds a StandardFloatMode.

// Rounds to nearest. With `keep_nonzero`, only zero becomes zero. Returns whether a block has inf
// or NaN.
bool encode_blocks(const float* values, std::size_t count, const Quantized& to, bool keep_nonzero);

// The codes are finite, as all that mpx writes are.
void decode_blocks(const Quantized& from, std::size_t count, float* values);

}  // namespace mpx::detail
