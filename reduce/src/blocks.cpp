#include "mpx/blocks.hpp"

#include <string>

#include "reduce/arguments.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx {
namespace {

using detail::reject;

BlockFormat checked(const BlockFormat& format) {
  const std::string name(to_string(format.dtype));
  const bool fp8 = format.dtype == DType::e4m3fn || format.dtype == DType::e5m2;
  if (format.scale > BlockScale::mx_floor) reject("the block format has no valid kind of scale");
  if (format.scale != BlockScale::amax) {
    if (!fp8) reject("MX codes are e4m3fn or e5m2, not " + name);
    if (format.target != 0) reject("MX blocks take no target");
    return detail::completed(format);
  }
  if (!fp8 && format.dtype != DType::fp16 && format.dtype != DType::hif8 &&
      format.dtype != detail::kInt8) {
    reject("block codes are e4m3fn, e5m2, fp16, hif8 or uint8, not " + name);
  }
  detail::check_block_size(format.block_size);
  const float largest = detail::largest_code(format.dtype);
  if (format.target != 0 && !(format.target >= 1 && format.target <= largest)) {
    reject("the target is " + detail::number_text(format.target) + ", but must be from 1 to " +
           detail::number_text(largest));
  }
  return detail::completed(format);
}

detail::Quantized checked(const ConstBuffer& values, const BlockFormat& format,
                          const ConstBuffer& codes, const ConstBuffer& scales,
                          detail::Place& place) {
  const auto check = [&](const ConstBuffer& buffer, const std::string& role, DType dtype,
                         std::size_t count) {
    detail::check_buffer(buffer, role);
    if (count != 0 && buffer.memory != values.memory)
      reject("the buffers are in different kinds of memory");
    if (buffer.dtype != dtype || buffer.count != count) {
      reject(role + " must be " + std::to_string(count) + " of " + std::string(to_string(dtype)) +
             ", not " + std::to_string(buffer.count) + " of " +
             std::string(to_string(buffer.dtype)));
    }
    if (!detail::is_one(buffer.multiplier)) {
      reject(role + " take no multiplier");
    }
    place.add(buffer, role);
    // Only quantize() writes through it, and that is given Buffers.
    return static_cast<std::byte*>(const_cast<void*>(buffer.data));
  };
  const DType scale_type = format.scale == BlockScale::amax ? DType::fp32 : DType::uint8;
  const detail::Quantized blocks = {
      checked(format), check(codes, "the codes", format.dtype, values.count),
      check(scales, "the scales", scale_type, block_count(format, values.count))};
  if (detail::overlap(values, codes) || detail::overlap(values, scales) ||
      detail::overlap(codes, scales)) {
    reject("the values, the codes and the scales must not overlap");
  }
  return blocks;
}

}  // namespace

std::size_t block_count(const BlockFormat& format, std::size_t count) {
  return detail::blocks_in(checked(format), count);
}

Result quantize(const ConstBuffer& input, const BlockFormat& format, const Buffer& codes,
                const Buffer& scales, const LocalOptions& options) {
  detail::Place place(options.stream);
  detail::check_floats(input, "input", place);
  const detail::Quantized blocks = checked(input, format, codes, scales, place);
  detail::check_multiplier(input, codes);
  detail::check_multiplier(input, scales);
  detail::LocalCall call(place, options.status);
  call.kernels().encode({detail::source_of(input), blocks, input.count, call.status()},
                        options.stream);
  return call.finish();
}

Result dequantize(const ConstBuffer& codes, const ConstBuffer& scales, const BlockFormat& format,
                  const Buffer& output, const LocalOptions& options) {
  detail::Place place(options.stream);
  detail::check_floats(output, "output", place);
  const detail::Quantized blocks = checked(output, format, codes, scales, place);
  detail::LocalCall call(place, options.status);
  call.kernels().decode({blocks, output.dtype, output.data, output.count, call.status()},
                        options.stream);
  return call.finish();
}

}  // namespace mpx
