// ShardedAdamW's fused update on its own, for gradients that are already reduced. The caller owns
// the state. Nothing here is collective. If an argument is invalid, a call throws an Error before
// it writes anything. Of AdamWOptions, only `lr` through `maximize`, `state` and `block_size` are
// used.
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
  /// For 16-bit weights, an fp32 copy of them. Where a weight differs from its rounded master, the
  /// master is reset to the weight, so this may start as zeros.
  Buffer master = {};
  /// The first moment, the second and, with amsgrad, its maximum. Each is moment_bytes() of uint8,
  /// and starts as zeros. The moments and the master must be aligned to 16 bytes.
  std::array<Buffer, 3> moments = {};
  std::int64_t step = 1;  ///< The number of this step for this tensor, from 1.
  /// The seed of the stochastic rounding. Replicas with the same seed stay bit-identical.
  std::uint64_t seed = 0;
};

/// The bytes needed to store one moment of a tensor with `count` elements.
MPX_EXPORT std::size_t moment_bytes(std::size_t count, StateKind kind, const AdamWOptions& options);

/// One AdamW step, in one pass over each tensor. As in PyTorch, an inf or NaN gradient reaches the
/// weights. On a GPU the work is queued on `stream`.
MPX_EXPORT void adamw_update(std::span<const AdamWTensor> tensors, const AdamWOptions& options,
                             Stream stream = {});

/// Decodes one of a tensor's stored moments to fp32, in host memory.
MPX_EXPORT void decode_moment(const std::array<Buffer, 3>& stored, StateKind kind,
                              const AdamWOptions& options, const Buffer& values);
/// The reverse of decode_moment(), rounding to nearest. A round trip restores exactly what
/// adamw_update() stored, unless a block's values are below 2^-100. Encode the second moment before
/// the first, because adaptive8 stores the first relative to it.
MPX_EXPORT void encode_moment(const ConstBuffer& values, StateKind kind,
                              const AdamWOptions& options, const std::array<Buffer, 3>& stored);

}  // namespace mpx
