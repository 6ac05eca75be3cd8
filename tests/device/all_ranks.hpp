#pragma once

#include "reduce/cuda/launch.hpp"

namespace mpx::test {

// The peer kernel of all ranks in one grid, with `blockIdx.y` as the rank. Its parameter points to
// a PeerLaunch for each.
detail::gpu::Kernel all_ranks_kernel();

}  // namespace mpx::test
