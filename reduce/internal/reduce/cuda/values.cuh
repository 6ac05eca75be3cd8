// A thread's elements to and from fp32. The hardware converts wherever that gives the contract's
// bits, and the codecs do the rest.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "reduce/cuda/memory.cuh"
// After the lane type.
#include "reduce/scaling-inl.h"

namespace mpx::detail::gpu {

template <std::size_t N>
using Values = std::array<float, N>;

template <DType T>
inline constexpr std::size_t kWidthOf = width(T);

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
inline constexpr bool kFp8Instructions = false;
#else
inline constexpr bool kFp8Instructions = true;
#endif

template <DType T>
inline constexpr bool kIsOcpFp8 = T == DType::e4m3fn || T == DType::e5m2;
template <DType T>
inline constexpr __nv_fp8_interpretation_t kFp8Kind = T == DType::e4m3fn ? __NV_E4M3 : __NV_E5M2;

MPX_LANE float2 widen_halves(std::uint32_t pair) {
  __half2_raw raw;
  raw.x = static_cast<std::uint16_t>(pair);
  raw.y = static_cast<std::uint16_t>(pair >> 16);
  return __half22float2(raw);
}

// The first N elements of `words`, exactly.
template <DType T, std::size_t N, std::size_t kWords>
MPX_LANE Values<N> widen(const std::array<std::uint32_t, kWords>& words) {
  constexpr std::size_t kWidth = kWidthOf<T>;
  Values<N> x;
#pragma unroll
  for (std::size_t i = 0; i < N; i += 2) {
    float2 pair;
    if constexpr (T == DType::fp16) {
      pair = widen_halves(words[i / 2]);
    } else if constexpr (T == DType::e5m2) {
      // It is the upper byte of an fp16.
      pair = widen_halves(__byte_perm(words[i / 4], 0, i % 4 == 0 ? 0x1404 : 0x3424));
    } else if constexpr (T == DType::e4m3fn && kFp8Instructions) {
      const auto codes = static_cast<__nv_fp8x2_storage_t>(code_at<2>(words, i / 2));
      pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
    } else {
      pair = {decode<T>(code_at<kWidth>(words, i)), decode<T>(code_at<kWidth>(words, i + 1))};
    }
    x[i] = pair.x;
    x[i + 1] = pair.y;
  }
  return x;
}

// For values in range, where the hardware agrees with the contract.
template <DType T>
MPX_LANE Bits narrow_pair(float low, float high) {
  if constexpr (T == DType::fp16) {
    const __half2_raw raw = __floats2half2_rn(low, high);
    return Or(raw.x, shift_left<16>(raw.y));
  } else if constexpr (T == DType::bf16) {
    const __nv_bfloat162_raw raw = __floats2bfloat162_rn(low, high);
    return Or(raw.x, shift_left<16>(raw.y));
  } else if constexpr (kIsOcpFp8<T> && kFp8Instructions) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kFp8Kind<T>);
  } else {
    return Or(encode_in_range<T>(low), shift_left<8>(encode_in_range<T>(high)));
  }
}

// Raises `flagged` for inf, NaN and overflow.
template <DType T, std::size_t N>
MPX_LANE Words<N * kWidthOf<T>> narrow(const Values<N>& x, bool& flagged) {
  constexpr std::size_t kWidth = kWidthOf<T>;
  Words<N* kWidth> words = {};
  if constexpr (kWidth > 1 || kIsOcpFp8<T>) {
    constexpr float kLargest = largest_value(T);
    bool in_range = true;
#pragma unroll
    for (std::size_t i = 0; i < N; ++i) in_range &= fabsf(x[i]) <= kLargest;
    if (in_range) {
#pragma unroll
      for (std::size_t i = 0; i < N; i += 2) {
        if constexpr (T == DType::fp32) {
          words[i] = as_bits(x[i]), words[i + 1] = as_bits(x[i + 1]);
        } else {
          put_code<2 * kWidth>(words, i / 2, narrow_pair<T>(x[i], x[i + 1]));
        }
      }
      return words;
    }
  }
#pragma unroll
  for (std::size_t i = 0; i < N; ++i) put_code<kWidth>(words, i, encode<T>(x[i], flagged));
  return words;
}

template <std::size_t N>
MPX_LANE Values<N> times(Values<N> x, float factor) {
#pragma unroll
  for (std::size_t i = 0; i < N; ++i) x[i] = Mul(x[i], factor);
  return x;
}

// The fp32 bits of the largest magnitude. NaN is larger than all else.
template <std::size_t N>
MPX_LANE Bits largest_magnitude(const Values<N>& x) {
  Bits most = 0;
#pragma unroll
  for (std::size_t i = 0; i < N; ++i) most = Max(most, magnitude(x[i]));
  return most;
}

// The index of the next float type, or kDTypes.
template <std::size_t kIndex>
inline constexpr std::size_t kFloatAfter = [] {
  std::size_t next = kIndex + 1;
  while (next < kDTypes && is_integer(static_cast<DType>(next))) ++next;
  return next;
}();

// Returns use(type) for a float type that is known only at run time. `type` converts to it as a
// constant.
template <std::size_t kIndex = 0, class Use>
MPX_LANE auto with_float_type(DType dtype, const Use& use) {
  constexpr auto kType = static_cast<DType>(kIndex);
  if constexpr (kFloatAfter<kIndex> < kDTypes) {
    if (dtype != kType) return with_float_type<kFloatAfter<kIndex>>(dtype, use);
  }
  return use(std::integral_constant<DType, kType>());
}

MPX_LANE Values<kRun> widen_any(DType dtype, const AnyRun& run) {
  return with_float_type(dtype, [&](auto type) { return widen<decltype(type)::value, kRun>(run); });
}

MPX_LANE AnyRun narrow_any(DType dtype, const Values<kRun>& x, bool& flagged) {
  return with_float_type(
      dtype, [&](auto type) { return resized<kRun>(narrow<decltype(type)::value>(x, flagged)); });
}

}  // namespace mpx::detail::gpu
