#include "mpx/blocks.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "mpx/local.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/quantizer.hpp"
#include "step.hpp"

namespace mpx {
namespace {

using detail::kLargestBlock;
using detail::refuse;
using Tile = std::array<float, kLargestBlock>;

BlockFormat checked(const BlockFormat& format) {
  const std::string name(to_string(format.dtype));
  const bool fp8 = format.dtype == DType::e4m3fn || format.dtype == DType::e5m2;
  if (format.scale > BlockScale::mx_floor) refuse("the block format has no valid kind of scale");
  if (format.scale != BlockScale::amax) {
    if (!fp8) refuse("MX codes are e4m3fn or e5m2, not " + name);
    if (format.target != 0) refuse("MX blocks take no target");
    return detail::completed(format);
  }
  if (!fp8 && format.dtype != DType::fp16 && format.dtype != DType::hif8 &&
      format.dtype != detail::kInt8) {
    refuse("block codes are e4m3fn, e5m2, fp16, hif8 or uint8, not " + name);
  }
  detail::check_block_size(format.block_size);
  const float largest = format.dtype == detail::kInt8 ? 127 : detail::largest_value(format.dtype);
  if (format.target != 0 && !(format.target >= 1 && format.target <= largest)) {
    refuse("the target is " + detail::number_text(format.target) + ", but must be from 1 to " +
           detail::number_text(largest));
  }
  return detail::completed(format);
}

detail::Quantized checked(const ConstBuffer& values, const BlockFormat& format,
                          const ConstBuffer& codes, const ConstBuffer& scales) {
  const auto check = [&](const ConstBuffer& buffer, const std::string& role, DType dtype,
                         std::size_t count) {
    detail::check_buffer(buffer, role);
    if (buffer.memory != values.memory) refuse("the buffers are in different kinds of memory");
    if (buffer.dtype != dtype || buffer.count != count) {
      refuse(role + " must be " + std::to_string(count) + " of " + std::string(to_string(dtype)) +
             ", not " + std::to_string(buffer.count) + " of " +
             std::string(to_string(buffer.dtype)));
    }
    if (buffer.multiplier.pointer() != nullptr || buffer.multiplier.value() != 1) {
      refuse(role + " take no multiplier");
    }
    // Only quantize() writes through it, and that is given Buffers.
    return static_cast<std::byte*>(const_cast<void*>(buffer.data));
  };
  const DType scale_type = format.scale == BlockScale::amax ? DType::fp32 : DType::uint8;
  const detail::Quantized blocks = {
      checked(format), check(codes, "the codes", format.dtype, values.count),
      check(scales, "the scales", scale_type, block_count(format, values.count))};
  if (detail::overlap(values, codes) || detail::overlap(values, scales) ||
      detail::overlap(codes, scales)) {
    refuse("the values, the codes and the scales must not overlap");
  }
  return blocks;
}

// Another program's codes may be inf or NaN, which no scale changes.
void restore_non_finite(const ConstBuffer& codes, Tile& values) {
  if (!detail::has_non_finite(static_cast<const std::byte*>(codes.data), codes.dtype, codes.count))
    return;
  Tile unscaled;
  convert(codes, {unscaled.data(), codes.count});
  for (std::size_t i = 0; i < codes.count; ++i) {
    if (!std::isfinite(unscaled[i])) values[i] = unscaled[i];
  }
}

}  // namespace

std::size_t block_count(const BlockFormat& format, std::size_t count) {
  return detail::blocks_in(checked(format), count);
}

Result quantize(const ConstBuffer& input, const BlockFormat& format, const Buffer& codes,
                const Buffer& scales) {
  detail::check_host_floats(input, "input");
  const detail::Quantized blocks = checked(input, format, codes, scales);
  detail::check_multiplier(input.multiplier, codes);
  detail::check_multiplier(input.multiplier, scales);
  const detail::StandardFloatMode mode;
  Tile values;
  bool flagged = false;
  for (std::size_t first = 0; first < input.count; first += values.size()) {
    const std::size_t count = std::min(values.size(), input.count - first);
    convert(detail::slice(input, first, count), {values.data(), count});
    flagged |= detail::encode_blocks(values.data(), count, blocks.from(first), false);
  }
  return Result(flagged);
}

Result dequantize(const ConstBuffer& codes, const ConstBuffer& scales, const BlockFormat& format,
                  const Buffer& output) {
  detail::check_host_floats(output, "output");
  const detail::Quantized blocks = checked(output, format, codes, scales);
  const detail::StandardFloatMode mode;
  Tile values;
  bool flagged = false;
  for (std::size_t first = 0; first < output.count; first += values.size()) {
    const std::size_t count = std::min(values.size(), output.count - first);
    detail::decode_blocks(blocks.from(first), count, values.data());
    restore_non_finite(detail::slice(codes, first, count), values);
    flagged |= convert({values.data(), count}, detail::slice(output, first, count)).found_inf();
  }
  return Result(flagged);
}

}  // namespace mpx
