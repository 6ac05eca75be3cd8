// The fused sums. A thread has up to eight loads of 16 bytes in flight, and its tree in registers.
#include <vector>

#include "cuda/jobs.hpp"
#include "reduce/cuda/terms.cuh"
#include "reduce/cuda/totals.cuh"

namespace mpx::detail::gpu {
namespace {

constexpr std::size_t kLoads = kMostFusedSources;

template <DType In, DType Out, std::size_t kSources>
__global__ __launch_bounds__(kThreads) void fused_sum(const __grid_constant__ Sums sums) {
  constexpr std::size_t kElements = kVectorBytes / kWidthOf<In>;
  constexpr std::size_t kOutBytes = kElements * kWidthOf<Out>;
  constexpr std::size_t kVectors = kLoads / kSources;
  if (has_failed(sums.guard)) return;

  bool flagged = false;
  double squares = 0;
  for_each_tile(sums.table, [&](const Sum& job, std::uint64_t tile) {
    const std::size_t first = tile * kVectors * kThreads + threadIdx.x;
    const std::size_t end = job.count / kElements;
    std::array<std::array<Words<kVectorBytes>, kSources>, kVectors> vectors = {};

#pragma unroll
    for (unsigned s = 0; s < kSources; ++s) {
      if (s >= job.runs) break;
      const SourceRun& source = sums.runs[job.first_run + s];

#pragma unroll
      for (std::size_t v = 0; v < kVectors; ++v) {
        const std::size_t at = first + v * kThreads;
        if (at < end) vectors[v][s] = load_words<kVectorBytes>(source.data + at * kVectorBytes);
      }
    }
    // Only now, since the compiler waits for each of these before it goes on.
    Values<kSources> weights = {};
#pragma unroll
    for (unsigned s = 0; s < kSources; ++s) {
      if (s < job.runs) weights[s] = weight_of(sums.runs[job.first_run + s]);
    }
    const float factor = factor_of(job);
#pragma unroll
    for (std::size_t v = 0; v < kVectors; ++v) {
      const std::size_t at = first + v * kThreads;
      if (at >= end) break;
      // An inf or NaN survives every operation, so the last rounding finds all.
      const auto result = times(subtree<In, 0, kSources>(vectors[v], weights, job.runs), factor);
      const Words<kOutBytes> codes = narrow<Out>(result, flagged);
      if (job.sinks[0] != nullptr) store_words<kOutBytes>(codes, job.sinks[0] + at * kOutBytes);
      if (job.sinks[1] != nullptr) store_words<kOutBytes>(codes, job.sinks[1] + at * kOutBytes);
      if (Out == DType::fp32 && job.sum_squares) squares = plus_squares(squares, result);
    }
  });
  if (flagged) raise_flag(sums.status);
  if (Out == DType::fp32 && sums.partials != nullptr)
    sum_in_grid(squares, sums.partials, &sums.status->sum_of_squares);
}

template <DType In, DType Out, std::size_t kSources>
FusedSum entry() {
  return {In, Out, kSources, kLoads / kSources * kThreads * kVectorBytes / width(In),
          kernel_of(fused_sum<In, Out, kSources>)};
}

// Owners sum within a type, into fp32, or from fp8 into bf16. Narrowing from fp32 has one
// or two sources.
template <DType... kNarrow>
std::vector<FusedSum> all_entries() {
  using enum DType;
  return {entry<fp32, fp32, 2>(),
          entry<kNarrow, kNarrow, 2>()...,
          entry<kNarrow, fp32, 2>()...,
          entry<fp32, kNarrow, 2>()...,
          entry<e4m3fn, bf16, 2>(),
          entry<e5m2, bf16, 2>(),
          entry<fp32, fp32, kLoads>(),
          entry<kNarrow, kNarrow, kLoads>()...,
          entry<kNarrow, fp32, kLoads>()...,
          entry<e4m3fn, bf16, kLoads>(),
          entry<e5m2, bf16, kLoads>()};
}

}  // namespace

std::span<const FusedSum> fused_sums() {
  // Never destroyed, like the communicators that may use them after main().
  static const auto* const all =
      new auto(all_entries<DType::bf16, DType::fp16, DType::e4m3fn, DType::e5m2>());
  return *all;
}

}  // namespace mpx::detail::gpu
