// Block-scaled formats, in which neighbouring elements share one scale. Nothing here is collective.
//
// A call's buffers are all on the host or all on one device, where the call is queued on a stream.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mpx/buffer.hpp"
#include "mpx/export.hpp"
#include "mpx/result.hpp"

namespace mpx {

enum class BlockScale : std::uint8_t {
  amax = 0,      ///< The block's largest magnitude, as fp32. It maps to the target.
  mx = 1,        ///< One E8M0 byte b, meaning 2^(b-127). It is rounded up, so nothing is clipped.
  mx_floor = 2,  ///< The same byte by the rule of OCP MX 1.0, which clips by up to 12.5%.
};

struct BlockFormat {
  /// The type of the codes: e4m3fn or e5m2. With an amax scale also fp16, hif8, or uint8, whose
  /// bytes then hold int8 codes in two's complement.
  DType dtype = DType::e4m3fn;
  BlockScale scale = BlockScale::amax;
  /// Elements in a block with an amax scale: a power of two from 32 to 4096. MX blocks have 32.
  std::size_t block_size = 128;
  /// What an amax maps to. 0 stands for the largest value of the codes, and for 15 in hif8.
  float target = 0;
};

/// How many scales `count` elements have. The last block may be short.
MPX_EXPORT std::size_t block_count(const BlockFormat& format, std::size_t count);

/// Rounds `input`, times its multiplier, to the nearest codes. `scales` is fp32 for an amax, and
/// uint8 for MX. A block with inf or NaN is flagged, and its scale is NaN. No two of the buffers
/// overlap. Throws an Error for invalid arguments.
MPX_EXPORT Result quantize(const ConstBuffer& input, const BlockFormat& format, const Buffer& codes,
                           const Buffer& scales, const LocalOptions& options = {});

/// The inverse of quantize(), into any float type. It flags inf, NaN and overflow.
MPX_EXPORT Result dequantize(const ConstBuffer& codes, const ConstBuffer& scales,
                             const BlockFormat& format, const Buffer& output,
                             const LocalOptions& options = {});

}  // namespace mpx
