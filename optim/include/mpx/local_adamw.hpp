// ShardedAdamW's fused update alone, for gradients that something else has reduced. The caller
// keeps the state. Nothing here is collective, and each call throws an Error if an argument is
// invalid, before it writes anything.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "mpx/adamw.hpp"

namespace mpx {

/// A tensor and its state, all on the host or all on one GPU.
struct AdamWTensor {
  Buffer value;          ///< The weights, in fp32, bf16 or fp16.
  ConstBuffer gradient;  ///< As many elements of one of those types, with no multiplier.
  /// For 16-bit weights, as many of fp32. Where a weight is not its master's rounded value, the
  /// master is read from it. So it may start as zeros.
  Buffer master = {};
  /// The first moment, the second, and with amsgrad its maximum: moment_bytes() of uint8 each,
  /// which start as zeros. They and the master are aligned to 16 bytes.
  std::array<Buffer, 3> moments = {};
  std::int64_t step = 1;  ///< Which step of this tensor it is, from 1.
  /// Of its rounding noise. Replicas need the same, and stay the same in every bit.
  std::uint64_t seed = 0;
};

/// Of a moment of so many elements. These functions use the options' first seven, `state` and
/// `block_size`.
MPX_EXPORT std::size_t moment_bytes(std::size_t count, StateKind kind, const AdamWOptions& options);

/// One step, in one pass over each tensor. As in PyTorch, inf and NaN reach the weights. On a GPU
/// it is queued on `stream`.
MPX_EXPORT void adamw_update(std::span<const AdamWTensor> tensors, const AdamWOptions& options,
                             Stream stream = {});

/// From one of a tensor's stored moments to fp32 and back, in host memory. The way back rounds to
/// nearest, and restores exactly what adamw_update() had stored, unless a block's values are below
/// 2^-100. Encode the second moment before the first, which adaptive8 stores relative to it.
MPX_EXPORT void decode_moment(const std::array<Buffer, 3>& stored, StateKind kind,
                              const AdamWOptions& options, const Buffer& values);
MPX_EXPORT void encode_moment(const ConstBuffer& values, StateKind kind,
                              const AdamWOptions& options, const std::array<Buffer, 3>& stored);

}  // namespace mpx
