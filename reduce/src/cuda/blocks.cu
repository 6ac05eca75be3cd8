// The block quantisers.
#include "cuda/pass.cuh"
#include "reduce/cuda/blocks.cuh"

namespace mpx::detail::gpu {
namespace {

__global__ __launch_bounds__(kMostThreads) void encode_all(const __grid_constant__ Pass pass) {
  const float weight = weight_of(pass.source);
  for_each_run(pass, [&](const AnyRun& run, std::size_t first, int count) {
    Values<kRun> x = times(widen_any(pass.source.dtype, run), weight);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (magnitude(x[i]) > kInfBits) x[i] = as_floats(kNanBits);  // Its sign reaches its code.
      if (i >= count) x[i] = 0;
    }
    const Bits amax = block_amax(pass.format, x);
    if (amax >= kInfBits) raise_flag(pass.status);
    const Factors factors = encoding(pass.format, amax, pass.scales, first, count);
    bool ignored = false;
    const AnyRun codes = pass.out == kInt8 ? int8_codes(factors, x)
                                           : narrow_any(pass.out, scaled(factors, x), ignored);
    store_any(codes, pass.sink, pass.out_width, first, count);
  });
}

__global__ __launch_bounds__(kThreads) void decode_all(const __grid_constant__ Pass pass) {
  for_each_run(pass, [&](const AnyRun& run, std::size_t first, int count) {
    if (count == 0) return;
    const Factors factors = decoding(pass.format, load_scale(pass.format, pass.scales, first));
    Values<kRun> x =
        pass.source.dtype == kInt8 ? int8_values(run) : widen_any(pass.source.dtype, run);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // Another program's codes may be inf or NaN, which no scale changes.
      if (!not_finite(x[i])) x[i] = i < count ? copy_sign(factors.size(x[i]), x[i]) : 0;
    }
    bool flagged = false;
    store_any(narrow_any(pass.out, x, flagged), pass.sink, pass.out_width, first, count);
    if (flagged) raise_flag(pass.status);
  });
}

}  // namespace

Kernel encode_kernel() { return kernel_of(encode_all); }
Kernel decode_kernel() { return kernel_of(decode_all); }

}  // namespace mpx::detail::gpu
