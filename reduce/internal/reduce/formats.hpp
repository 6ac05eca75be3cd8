// The one description of each element format. The codecs and the parser follow from it.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "mpx/dtype.hpp"
#include "reduce/names.hpp"

namespace mpx::detail {

enum class Layout : std::uint8_t {
  integer,
  binary,       // Sign, exponent, mantissa. Ties round to even.
  binary_fp16,  // The same fields. A value is rounded to fp16, and then with ties away from zero.
  tapered,      // HiFloat8: fewer mantissa bits for larger exponents. Ties round away from zero.
};

inline constexpr std::int32_t kNoCode = -1;

struct Format {
  Names names;
  std::size_t bytes = 0;
  Layout layout = Layout::integer;
  int mantissa_bits = 0;
  int bias = 0;
  std::int32_t largest = kNoCode;  // Code of the largest finite value.
  std::int32_t inf = kNoCode;
  std::int32_t nan = kNoCode;  // The canonical one.

  [[nodiscard]] constexpr int sign_bit() const { return 8 * static_cast<int>(bytes) - 1; }
  [[nodiscard]] constexpr std::int32_t magnitude_mask() const {
    return static_cast<std::int32_t>((1U << sign_bit()) - 1);
  }
  // A format without -0 spends that code on its only NaN.
  [[nodiscard]] constexpr bool has_negative_zero() const { return nan <= magnitude_mask(); }
};

// In the order of DType.
inline constexpr std::array<Format, 10> kFormats = {{
    {{"fp32", "float float32 f32 single"},
     4,
     Layout::binary,
     23,
     127,
     0x7F7FFFFF,
     0x7F800000,
     0x7FC00000},
    {{"fp16", "half float16 f16"}, 2, Layout::binary, 10, 15, 0x7BFF, 0x7C00, 0x7E00},
    {{"bf16", "bfloat16 bfloat"}, 2, Layout::binary, 7, 127, 0x7F7F, 0x7F80, 0x7FC0},
    {{"e4m3fn", "e4m3 fp8 float8 f8"}, 1, Layout::binary, 3, 7, 0x7E, kNoCode, 0x7F},
    {{"e5m2"}, 1, Layout::binary, 2, 15, 0x7B, 0x7C, 0x7E},
    {{"e4m3fnuz"}, 1, Layout::binary, 3, 8, 0x7F, kNoCode, 0x80},
    {{"e4m3b15"}, 1, Layout::binary_fp16, 3, 15, 0x7F, kNoCode, kNoCode},
    {{"hif8", "hifloat8 hifp8"}, 1, Layout::tapered, 3, 0, 0x6E, 0x6F, 0x80},
    {{"int32", "i32 int"}, 4},
    {{"uint8", "u8 byte"}, 1},
}};

inline constexpr std::size_t kDTypes = kFormats.size();

constexpr std::size_t index_of(DType dtype) { return static_cast<std::size_t>(dtype); }

// These take a dtype that has been validated.
constexpr const Format& format_of(DType dtype) { return kFormats[index_of(dtype)]; }
constexpr std::size_t width(DType dtype) { return format_of(dtype).bytes; }
constexpr bool is_integer(DType dtype) { return format_of(dtype).layout == Layout::integer; }

// An argument that converts to T as a constant.
template <DType T>
inline constexpr std::integral_constant<DType, T> kConstant;

// A table by dtype. A float type's entry is make(kConstant<type>).
template <class Entry, class Make>
constexpr std::array<Entry, kDTypes> table_of_floats(const Make& make) {
  const auto entry = [&](auto type) -> Entry {
    if constexpr (is_integer(type)) {
      return {};
    } else {
      return make(type);
    }
  };
  return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{entry(kConstant<static_cast<DType>(kIndex)>)...};
  }
  (std::make_index_sequence<kDTypes>());
}

// The largest finite value of a float type.
constexpr float largest_value(DType dtype) {
  const Format& format = format_of(dtype);
  if (format.layout == Layout::tapered) return 32768;
  return std::bit_cast<float>((format.largest << (23 - format.mantissa_bits)) +
                              ((127 - format.bias) << 23));
}

}  // namespace mpx::detail
