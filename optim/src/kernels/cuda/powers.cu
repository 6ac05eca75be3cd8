// The exact sum of a shard's magnitudes or squares. Sixteen threads sum a block in the host's
// order.
#include "kernels/cuda/jobs.hpp"
#include "reduce/cuda/grid.cuh"

namespace mpx::detail::gpu {
namespace {

constexpr unsigned kGroup = kNormBlock / kRun;

MPX_LANE double magnitude_at(const Update& job, std::size_t at) {
  if (at >= job.count) return 0;
  return fabsf(job.gradient_type == DType::fp32
                   ? __ldcs(reinterpret_cast<const float*>(job.gradient) + at)
                   : as_floats(shift_left<16>(
                         __ldcs(reinterpret_cast<const std::uint16_t*>(job.gradient) + at))));
}

__global__ __launch_bounds__(kThreads) void add_powers(const __grid_constant__ Updates updates) {
  __shared__ std::array<double, kThreads / kGroup> of_blocks;
  unsigned long long digit = 0;  // The one that has this thread's number.
  for_each_tile(updates.table, [&](const Update& job, std::uint64_t tile) {
    const std::size_t first =
        tile * kThreads * kRun + threadIdx.x / kGroup * kNormBlock + threadIdx.x % kGroup;
    double sum = 0;
#pragma unroll
    for (std::size_t i = 0; i < kRun; ++i) {
      const double x = magnitude_at(job, first + i * kGroup);
      sum = fma(x, updates.squares ? x : 1.0, sum);
    }
    for (int distance = kGroup / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % kGroup == 0) of_blocks[threadIdx.x / kGroup] = sum;
    __syncthreads();
    if (threadIdx.x < ExactSum::kDigits) {
      for (const double block : of_blocks) digit += ExactSum::digit_of(block, threadIdx.x);
    }
    __syncthreads();
  });
  if (digit != 0)
    atomicAdd(reinterpret_cast<unsigned long long*>(updates.sum->digits.data()) + threadIdx.x,
              digit);
}

}  // namespace

Kernel powers_kernel() { return kernel_of(add_powers); }

}  // namespace mpx::detail::gpu
