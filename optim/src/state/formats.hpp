// The one description of each state format. The host's kernels and CUDA's follow from it.
#pragma once

#include <array>
#include <utility>

#include "mpx/blocks.hpp"
#include "reduce/host/quantizer.hpp"

namespace mpx::detail {

// The first and the second moment, in the order of StateFormat.
inline constexpr std::array<std::array<BlockFormat, 2>, 7> kMoments = {{
    {{{DType::fp32}, {DType::fp32}}},
    {{{DType::bf16}, {DType::bf16}}},
    {{{DType::fp16}, {DType::fp16}}},
    {{{DType::e4m3fn}, {DType::e5m2}}},
    {{{.dtype = DType::hif8, .target = 15}, {.dtype = DType::hif8, .target = 224}}},
    {{{DType::e4m3fn, BlockScale::mx}, {DType::e5m2, BlockScale::mx}}},
    {{{kInt8}, {kInt8}}},
}};

// adaptive8 has the sizes of int8 in blocks, and kernels/adaptive-inl.h says what the bytes mean.
constexpr bool is_adaptive(DType codes) { return codes == kInt8; }

// The type of the second moment and its maximum under amsgrad. A maximum keeps every upward
// rounding, which in 8 bits would leave it a fifth too high.
constexpr DType amsgrad_second(DType type) { return width(type) == 1 ? DType::bf16 : type; }
constexpr DType amsgrad_first(DType type) { return is_adaptive(type) ? DType::bf16 : type; }

// A table by StateFormat. An entry is make(first, second, both under amsgrad), each a kConstant.
template <class Make>
constexpr auto table_of_formats(const Make& make) {
  return [&]<std::size_t... kState>(std::index_sequence<kState...>) {
    return std::array{make(kConstant<kMoments[kState][0].dtype>,
                           kConstant<kMoments[kState][1].dtype>,
                           kConstant<amsgrad_first(kMoments[kState][0].dtype)>,
                           kConstant<amsgrad_second(kMoments[kState][1].dtype)>)...};
  }
  (std::make_index_sequence<kMoments.size()>());
}

}  // namespace mpx::detail
