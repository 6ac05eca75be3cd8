// Sums over the threads of a block and of a grid.
#pragma once

#include "reduce/cuda/grid.cuh"
#include "reduce/cuda/sum.hpp"
#include "reduce/cuda/values.cuh"

namespace mpx::detail::gpu {

// Only thread 0 gets the sum.
MPX_LANE double sum_in_block(double value) {
  __shared__ std::array<double, kThreads / kWarp> of_warps;
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (threadIdx.x != 0) return 0;
  for (unsigned warp = 1; warp < kThreads / kWarp; ++warp) value += of_warps[warp];
  return value;
}

// Adds every thread's value to `total`. Atomic additions would come in another order in each run,
// so the block that finishes last adds up those of all blocks. Returns true in the one thread that
// has stored the total, which sees all that the grid wrote before.
MPX_LANE bool sum_in_grid(double value, Partials* partials, double* total) {
  __shared__ bool last;
  double* const of_blocks = partials->of_blocks.data();
  value = sum_in_block(value);
  if (threadIdx.x == 0) {
    __stcg(of_blocks + blockIdx.x, value);
    __threadfence();
    last = atomicInc(&partials->arrived, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return false;
  value = 0;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) {
    value += __ldcg(of_blocks + block);
  }
  value = sum_in_block(value);
  if (threadIdx.x == 0) __stcg(total, __ldcg(total) + value);
  return threadIdx.x == 0;
}

// A float's square is exact in fp64.
template <std::size_t N>
MPX_LANE double plus_squares(double sum, const Values<N>& x, int count = N) {
#pragma unroll
  for (int i = 0; i < static_cast<int>(N); ++i) {
    if (i < count) sum = fma(double{x[i]}, double{x[i]}, sum);
  }
  return sum;
}

}  // namespace mpx::detail::gpu
