// Reading the one source of a pass.
#pragma once

#include "cuda/jobs.hpp"
#include "reduce/cuda/terms.cuh"

namespace mpx::detail::gpu {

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

}  // namespace mpx::detail::gpu
