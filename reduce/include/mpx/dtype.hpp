#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "mpx/export.hpp"

namespace mpx {

/// An element type. Any float type can be the input, the accumulator or the output of a sum.
enum class DType : std::uint8_t {
  fp32 = 0,
  fp16 = 1,
  bf16 = 2,
  e4m3fn = 3,    ///< OCP fp8, with no inf.
  e5m2 = 4,      ///< OCP fp8.
  e4m3fnuz = 5,  ///< AMD's fp8, with no inf and no -0.
  e4m3b15 = 6,   ///< mscclpp's fp8, with no inf and no NaN.
  hif8 = 7,      ///< Ascend HiFloat8.
  int32 = 8,
  uint8 = 9,
};

/// Every dtype, in the order of their numbers.
MPX_EXPORT std::span<const DType> all_dtypes();

/// Bytes per element.
MPX_EXPORT std::size_t size_of(DType dtype);

MPX_EXPORT bool is_float(DType dtype);

/// The enumerator's name.
MPX_EXPORT std::string_view to_string(DType dtype);

/// Reads a name in any letter case, with `-` for `_`, under the spellings of NCCL, PyTorch and
/// numpy too (`half`, `bfloat16`, `float8_e4m3fn`, `u8`). Throws an Error that lists the names.
MPX_EXPORT DType parse_dtype(std::string_view name);

}  // namespace mpx
