// Reading the sources of a job, and summing over a grid.
#pragma once

#include "cuda/jobs.hpp"
#include "reduce/cuda/grid.cuh"
#include "reduce/cuda/values.cuh"

namespace mpx::detail::gpu {

// Of the source that lies `offset` bytes after the run's first.
MPX_LANE float weight_of(const SourceRun& run, std::size_t offset = 0) {
  if (run.weight_at == nullptr) return run.weight;
  return __ldg(
      reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(run.weight_at) + offset));
}

// Calls visit(run, its first element, its count) for each of this thread's runs in a tile of a
// pass, even one beyond the end. All are loaded first.
template <class Visit>
MPX_LANE void for_each_run(const SourceRun& source, std::uint64_t count, std::uint64_t tile,
                           const Visit& visit) {
  constexpr std::size_t kRuns = kPassElements / kRun;
  const std::size_t apart = std::size_t{blockDim.x} * kRun;
  std::size_t first = tile * kRuns * apart + std::size_t{threadIdx.x} * kRun;
  std::array<AnyRun, kRuns> runs;
#pragma unroll
  for (std::size_t i = 0; i < kRuns; ++i) {
    const std::size_t at = first + i * apart;
    runs[i] = load_any(source.data, source.width, at, run_count(at, count));
  }
  // The runs move up, so that one copy of `visit` serves them all.
#pragma unroll 1
  for (std::size_t i = 0; i < kRuns && first - threadIdx.x * kRun < count; ++i, first += apart) {
    visit(runs[0], first, run_count(first, count));
#pragma unroll
    for (std::size_t next = 1; next < kRuns; ++next) runs[next - 1] = runs[next];
  }
}

// The same for all of this block's tiles.
template <class Visit>
MPX_LANE void for_each_run(const Pass& pass, const Visit& visit) {
  for (std::uint64_t tile = blockIdx.x; tile * blockDim.x * kPassElements < pass.count;
       tile += gridDim.x) {
    for_each_run(pass.source, pass.count, tile, visit);
  }
}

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
// so the block that finishes last adds up those of all blocks.
MPX_LANE void sum_in_grid(double value, Partials* partials, double* total) {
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
  if (!last) return;
  value = 0;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) {
    value += __ldcg(of_blocks + block);
  }
  value = sum_in_block(value);
  if (threadIdx.x == 0) __stcg(total, __ldcg(total) + value);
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
