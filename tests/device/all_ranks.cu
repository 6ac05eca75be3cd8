#include "device/all_ranks.hpp"

#include "peer/cuda/collective.cuh"

namespace mpx::test {
namespace {

__global__ __launch_bounds__(detail::gpu::kThreads,
                             1) void all_ranks(const detail::PeerLaunch* launches) {
  detail::gpu::PeerBlock(launches[blockIdx.y]).run();
}

}  // namespace

detail::gpu::Kernel all_ranks_kernel() { return detail::gpu::kernel_of(all_ranks); }

}  // namespace mpx::test
