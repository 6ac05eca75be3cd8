// Norms, and the cast that records an amax.
#include <cmath>

#include "cuda/pass.cuh"
#include "reduce/cuda/totals.cuh"

namespace mpx::detail::gpu {
namespace {

// A kernel's registers are those of its most demanding path, which is pow().
template <bool kAnyPower>
__global__ __launch_bounds__(kThreads) void measure(const __grid_constant__ Measures measures) {
  const bool largest = measures.power == double{INFINITY};
  double sum = 0;
  Bits most = 0;
  for_each_tile(measures.table, [&](const Measure& job, std::uint64_t tile) {
    const float weight = weight_of(job.source);
    for_each_run(job.source, job.count, tile, [&](const AnyRun& run, std::size_t, int count) {
      Values<kRun> x = times(widen_any(job.source.dtype, run), weight);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = i < count ? fabsf(x[i]) : 0;
      if constexpr (kAnyPower) {
#pragma unroll 1
        for (int done = 0; done < count; ++done) {
          sum += pow(x[0] / __ldg(measures.unit), measures.power);
#pragma unroll
          for (int i = 1; i < kRun; ++i) x[i - 1] = x[i];
        }
      } else if (largest) {
        most = Max(most, largest_magnitude(x));
      } else if (measures.power == 2) {
        sum = plus_squares(sum, x);
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum += x[i];
      }
    });
  });
  if (!largest) return static_cast<void>(sum_in_grid(sum, measures.partials, measures.total));
  // As integers, magnitudes are in order, and NaN is the largest.
  const double amax = as_floats(largest_in_group(most, kThreads));
  if (threadIdx.x == 0) {
    atomicMax(reinterpret_cast<unsigned long long*>(measures.total),
              static_cast<unsigned long long>(__double_as_longlong(amax)));
  }
}

__global__ __launch_bounds__(kThreads) void saturate(const __grid_constant__ Pass pass) {
  const float weight = weight_of(pass.source);
  Bits most = 0;
  for_each_run(pass, [&](const AnyRun& run, std::size_t first, int count) {
    Values<kRun> x = times(widen_any(pass.source.dtype, run), weight);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) most = Max(most, magnitude(x[i]));
      x[i] = saturated(x[i], pass.scale, as_bits(pass.largest));
    }
    bool ignored = false;
    store_any(narrow_any(pass.out, x, ignored), pass.sink, pass.out_width, first, count);
  });
  most = largest_in_group(most, kThreads);
  if (threadIdx.x != 0) return;
  atomicMax(reinterpret_cast<Bits*>(pass.amax), most);
  if (most >= kInfBits) raise_flag(pass.status);
}

}  // namespace

Kernel measure_kernel(double power) {
  const bool simple = power == 1 || power == 2 || std::isinf(power);
  return kernel_of(simple ? measure<false> : measure<true>);
}

Kernel saturate_kernel() { return kernel_of(saturate); }

}  // namespace mpx::detail::gpu
