// A thread's run of a block, to its codes and back.
#pragma once

#include "reduce/cuda/scales.cuh"

namespace mpx::detail::gpu {

MPX_LANE Values<kRun> scaled(const Factors& factors, Values<kRun> x) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) x[i] = copy_sign(factors.size(x[i]), x[i]);
  return x;
}

MPX_LANE AnyRun int8_codes(const Factors& factors, const Values<kRun>& x) {
  AnyRun codes = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    put_code<1>(codes, i, signed_code<kInt8>(nearest_code<kInt8>(factors.size(x[i])), x[i]));
  return codes;
}

MPX_LANE Values<kRun> int8_values(const AnyRun& codes) {
  Values<kRun> x;
#pragma unroll
  for (int i = 0; i < kRun; ++i) x[i] = int8_value(code_at<1>(codes, i));
  return x;
}

// The codes of a wire's blocks are e4m3fn or int8, and finite.
MPX_LANE Values<kRun> wire_values(const AnyRun& codes, DType dtype, const Factors& factors) {
  return scaled(factors, dtype == kInt8 ? int8_values(codes) : widen<DType::e4m3fn, kRun>(codes));
}

}  // namespace mpx::detail::gpu
