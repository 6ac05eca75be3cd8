// The kernel for every sum and conversion that has no fused one.
#include "reduce/cuda/tree.cuh"

#include "cuda/jobs.hpp"
#include "reduce/cuda/totals.cuh"

namespace mpx::detail::gpu {
namespace {

__global__ __launch_bounds__(kThreads) void tree(const __grid_constant__ Sums sums) {
  if (has_failed(sums.guard)) return;
  bool flagged = false;
  double squares = 0;
  for_each_tile(sums.table, [&](const Sum& job, std::uint64_t tile) {
    const std::size_t first = tile * kTreeTile + std::size_t{threadIdx.x} * kRun;
    const int count = run_count(first, job.count);
    if (count == 0) return;
    // The zeros after a short run raise the flag only under a weight that is not finite, when the
    // elements raise it too.
    Run x;
    const AnyRun codes = reduce_run(sums.runs.data(), job, first, count, x, flagged);
#pragma unroll 1
    for (std::byte* const sink : job.sinks) {
      if (sink != nullptr) store_any(codes, sink, job.out_width, first, count);
    }
    if (job.sum_squares) squares = plus_squares(squares, x, count);
  });
  if (flagged) raise_flag(sums.status);
  if (sums.partials != nullptr) sum_in_grid(squares, sums.partials, &sums.status->sum_of_squares);
}

}  // namespace

Kernel tree_kernel() { return kernel_of(tree); }

}  // namespace mpx::detail::gpu
