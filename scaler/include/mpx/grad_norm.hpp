// The norm of all gradients together, and clipping by it. The gradients are all on the host or all
// on one device, for which a call waits once.
#pragma once

#include <cstddef>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/communicator.hpp"
#include "mpx/export.hpp"

namespace mpx {

struct NormOptions {
  /// The p of the p-norm: any number above 0, or infinity.
  double norm_type = 2;
  /// Whether each rank has other gradients. If not, each has all of them, as after an allreduce.
  bool sharded = false;
  /// Multiplies the norm. For gradients that stay scaled, it is the inverse of the loss scale.
  double scale = 1;
  /// The buffers of this rank that the norm leaves out, by index, since another rank counts their
  /// replicas. They are still clipped.
  std::vector<std::size_t> replicas = {};
  Stream stream = {};
};

/// Collective. The norm is summed in fp64, rounded to fp32, and the same on all ranks. It is inf or
/// NaN if a gradient is. The ranks must agree on `norm_type`, `sharded` and `scale`.
MPX_EXPORT float grad_norm(const Communicator& comm, ConstBufferList gradients,
                           const NormOptions& options = {});

/// Collective. Returns the norm, and multiplies the gradients by max_norm / (norm + 1e-6) if that
/// is below 1. A norm that is not finite leaves them as they are.
MPX_EXPORT float clip_grad_norm(const Communicator& comm, BufferList gradients, double max_norm,
                                const NormOptions& options = {});

}  // namespace mpx
