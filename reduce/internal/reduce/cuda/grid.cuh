// How a kernel's threads find their work, and combine what they found.
#pragma once

#include "reduce/cuda/lane.cuh"
#include "reduce/cuda/launch.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail::gpu {

inline constexpr unsigned kWarp = 32;
inline constexpr unsigned kWholeWarp = ~0U;
inline constexpr unsigned kMostThreads = threads_for_blocks_of(kLargestBlock);

template <class Parameter>
Kernel kernel_of(void (*function)(Parameter)) {
  static_assert(sizeof(Parameter) <= 4096, "the limit that every driver has");
  return {reinterpret_cast<const void*>(function),
          [](const void* erased, const cudaLaunchConfig_t& config, const void* parameter) {
            return cudaLaunchKernelEx(
                &config, reinterpret_cast<decltype(function)>(const_cast<void*>(erased)),
                *static_cast<const Parameter*>(parameter));
          }};
}

// The first of `count` jobs whose end(job) is above `position`. The ends are sorted, and the last
// one is above it.
template <class End>
MPX_LANE unsigned first_above(std::uint64_t position, unsigned count, const End& end) {
  unsigned low = 0;
  for (unsigned high = count - 1; low < high;) {
    const unsigned middle = (low + high) / 2;
    if (position < end(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Calls visit(job, tile within the job) for each tile of this block.
template <class Table, class Visit>
MPX_LANE void for_each_tile(const Table& table, const Visit& visit) {
  for (std::uint64_t tile = blockIdx.x; tile < table.tiles(); tile += gridDim.x) {
    const unsigned job = first_above(tile, table.count, [&](unsigned i) { return table.ends[i]; });
    visit(table.jobs[job], job == 0 ? tile : tile - table.ends[job - 1]);
  }
}

MPX_LANE bool has_failed(const StatusData* guard) {
  return guard != nullptr && __ldca(&guard->failed) != 0;
}

MPX_LANE void raise_flag(StatusData* status) { __stwb(&status->found_inf, std::uint64_t{1}); }

MPX_LANE StatusData load_status(const StatusData* from) {
  return {__ldcg(&from->found_inf), __ldcg(&from->sum_of_squares), __ldcg(&from->failed),
          __ldcg(&from->epoch)};
}

MPX_LANE void store_status(StatusData* to, const StatusData& status) {
  __stcg(&to->found_inf, status.found_inf);
  __stcg(&to->sum_of_squares, status.sum_of_squares);
  __stcg(&to->failed, status.failed);
  __stcg(&to->epoch, status.epoch);
}

MPX_LANE void add_status(StatusData* into, const StatusData& more) {
  StatusData sum = load_status(into);
  sum.add(more);
  store_status(into, sum);
}

// The largest `size` in each aligned group of `group` threads, a power of two. All of a block's
// threads call it.
MPX_LANE Bits largest_in_group(Bits size, unsigned group) {
  for (unsigned distance = 1; distance < group && distance < kWarp; distance *= 2) {
    size = Max(size, __shfl_xor_sync(kWholeWarp, size, static_cast<int>(distance)));
  }
  if (group <= kWarp) return size;
  __shared__ std::array<Bits, kMostThreads / kWarp> of_warps;
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = size;
  __syncthreads();
  const unsigned first = (threadIdx.x & ~(group - 1)) / kWarp;

#pragma unroll 1
  for (unsigned i = 0; i < group / kWarp; ++i) size = Max(size, of_warps[first + i]);
  __syncthreads();  // Before the next call writes them.
  return size;
}

}  // namespace mpx::detail::gpu
