// The optimizer's kernels on host memory. The caller holds a StandardFloatMode.
#pragma once

#include "coefficients.hpp"
#include "shard.hpp"

namespace mpx::detail {

// One AdamW step on a part, in one pass over its memory. It refreshes the master first, and
// rounds the weights from it last.
void update(const Holding& part, const Coefficients& coefficients);

// Where a narrow weight is not its master's rounded value, the master becomes the weight.
void refresh_master(const Holding& part);

}  // namespace mpx::detail
