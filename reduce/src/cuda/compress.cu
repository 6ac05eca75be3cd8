// A sum, its error feedback, its codes for a lossy wire and their value, in one pass.
#include "cuda/jobs.hpp"
#include "reduce/cuda/tree.cuh"

namespace mpx::detail::gpu {
namespace {

MPX_LANE std::byte* bytes_of(float* residuals) { return reinterpret_cast<std::byte*>(residuals); }

MPX_LANE float load_factor(const Residuals& residuals) {
  return residuals.factors_at != nullptr ? __ldg(residuals.factors_at) : residuals.load;
}
MPX_LANE float store_factor(const Residuals& residuals) {
  return residuals.factors_at != nullptr ? __ldg(residuals.factors_at + 1) : residuals.store;
}

MPX_LANE Run sum_with_residuals(const SourceRuns& runs, const Compress& job, std::size_t first,
                                int count, bool& flagged) {
  Run y = {};
  if (count == 0) return y;
  y = widen<DType::fp32, kRun>(reduce_run(runs.data(), job.sum, first, count, y, flagged));
  if (job.residuals.now != nullptr) {
    const AnyRun old = load_any(bytes_of(job.residuals.now), sizeof(float), first, count);
    store_any(old, bytes_of(job.residuals.before), sizeof(float), first, count);
    y = each(y, times(widen<DType::fp32, kRun>(old), load_factor(job.residuals)),
             [](float a, float b) { return Add(a, b); });
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i >= count) y[i] = 0;
  }
  return y;
}

// Stores the codes, and returns their value. All threads call it.
MPX_LANE Run send(const Compress& job, const Run& y, std::size_t first, int count, bool& flagged) {
  if (job.codes == nullptr) return y;
  if (job.scaling == Scaling::none) {
    const bool half = job.wire == DType::fp16;
    const AnyRun codes =
        resized<kRun>(half ? narrow<DType::fp16>(y, flagged) : narrow<DType::bf16>(y, flagged));
    store_any(codes, job.codes, 2, first, count);
    return half ? widen<DType::fp16, kRun>(codes) : widen<DType::bf16, kRun>(codes);
  }
  const BlockFormat format = wire_blocks(job.wire, job.scaling);
  const Bits amax = block_amax(format, y);
  flagged |= amax >= kInfBits;
  const Factors factors = encoding(format, amax, job.scales, first, count);
  const AnyRun codes = job.wire == kInt8
                           ? int8_codes(factors, y)
                           : resized<kRun>(narrow<DType::e4m3fn>(scaled(factors, y), flagged));
  store_any(codes, job.codes, 1, first, count);
  return wire_values(codes, job.wire, decoding(format, scale_for(format, amax)));
}

__global__ __launch_bounds__(kThreads) void compress(const __grid_constant__ Compressions all) {
  if (has_failed(all.guard)) return;
  bool flagged = false;
  for_each_tile(all.table, [&](const Compress& job, std::uint64_t tile) {
    const std::size_t first = tile * kTreeTile + std::size_t{threadIdx.x} * kRun;
    const int count = run_count(first, job.sum.count);
    const Run y = sum_with_residuals(all.runs, job, first, count, flagged);
    const Run value = send(job, y, first, count, flagged);
    if (count == 0 || (job.sink == nullptr && job.residuals.now == nullptr)) return;

    const AnyRun output = narrow_any(job.out, times(value, job.late), flagged);
    if (job.sink != nullptr) store_any(output, job.sink, job.out_width, first, count);
    if (job.residuals.now == nullptr) return;
    const Run lost = each(times(y, job.late), times(widen_any(job.out, output), -1),
                          [](float a, float b) { return Add(a, b); });
    store_any(narrow<DType::fp32>(times(lost, store_factor(job.residuals)), flagged),
              bytes_of(job.residuals.now), sizeof(float), first, count);
  });
  if (flagged) raise_flag(all.status);
}

}  // namespace

Kernel compress_kernel() { return kernel_of(compress); }

}  // namespace mpx::detail::gpu
