#include <array>

#include "calls/primitives.hpp"
#include "oracle/cuda/check.hpp"

namespace mpx::bench {
namespace {

using LargeParameter = std::array<std::byte, 4096>;

__global__ void nothing(const __grid_constant__ LargeParameter /*parameter*/) {}

}  // namespace

void launch_nothing(Stream stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(1);
  config.blockDim = dim3(256);
  config.stream = static_cast<cudaStream_t>(stream.handle);
  oracle::check_cuda(cudaLaunchKernelEx(&config, nothing, LargeParameter()));
}

}  // namespace mpx::bench
