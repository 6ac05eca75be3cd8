#include "peer/cuda/kernel.hpp"

#include "peer/cuda/collective.cuh"

namespace mpx::detail::gpu {
namespace {

__global__ __launch_bounds__(kThreads,
                             1) void peer_collective(const __grid_constant__ PeerLaunch launch) {
  PeerBlock(launch).run();
}

}  // namespace

Kernel peer_kernel() { return kernel_of(peer_collective); }

}  // namespace mpx::detail::gpu
