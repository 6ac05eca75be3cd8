#pragma once

#include "reduce/cuda/launch.hpp"

namespace mpx::detail::gpu {

// Its parameter is a PeerLaunch.
Kernel peer_kernel();

}  // namespace mpx::detail::gpu
