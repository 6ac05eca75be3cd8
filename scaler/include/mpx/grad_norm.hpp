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
  /// Whether each rank holds different gradients. If not, each holds all of them, as after an
  /// allreduce.
  bool sharded = false;
  /// Multiplies the norm. For gradients that stay scaled, it is the inverse of the loss scale.
  double scale = 1;
  /// The indices of this rank's buffers to leave out of the norm, because another rank counts their
  /// replicas. They are still clipped.
  std::vector<std::size_t> replicas = {};
  Stream stream = {};
};

/// Returns the norm of all gradients together. Collective. The norm is summed in fp64, rounded to
/// fp32, and the same on all ranks. It is inf or NaN if a gradient is. The ranks must agree on
/// `norm_type`, `sharded` and `scale`.
MPX_EXPORT float grad_norm(const Communicator& comm, ConstBufferList gradients,
                           const NormOptions& options = {});

/// Clips the gradients to `max_norm` and returns their norm before clipping. Collective. It
/// multiplies them by max_norm / (norm + 1e-6) if that is below 1. A norm that is not finite leaves
/// them unchanged.
MPX_EXPORT float clip_grad_norm(const Communicator& comm, BufferList gradients, double max_norm,
                                const NormOptions& options = {});

}  // namespace mpx
