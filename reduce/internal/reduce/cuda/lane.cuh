// The names of lanes-inl.h for one thread of a GPU, so that the arithmetic written in them runs
// there too. Include it before any *-inl.h.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define MPX_ONE_LANE
#define MPX_LANE __device__ __forceinline__
#define HWY_NAMESPACE gpu
#define HWY_BEFORE_NAMESPACE() static_assert(true)
#define HWY_AFTER_NAMESPACE() static_assert(true)

namespace mpx::detail::gpu {

using Floats = float;
using Bits = std::int32_t;
using Mask = bool;

// NOLINTBEGIN(readability-identifier-naming): these are Highway's names.

// The intrinsics are never fused or approximated, whatever the compiler's flags.
MPX_LANE Floats Add(Floats a, Floats b) { return __fadd_rn(a, b); }
MPX_LANE Floats Sub(Floats a, Floats b) { return __fsub_rn(a, b); }
MPX_LANE Floats Mul(Floats a, Floats b) { return __fmul_rn(a, b); }
MPX_LANE Floats Div(Floats a, Floats b) { return __fdiv_rn(a, b); }
MPX_LANE Floats Sqrt(Floats a) { return __fsqrt_rn(a); }

MPX_LANE Bits Add(Bits a, Bits b) { return static_cast<Bits>(static_cast<std::uint32_t>(a) + b); }
MPX_LANE Bits Sub(Bits a, Bits b) { return static_cast<Bits>(static_cast<std::uint32_t>(a) - b); }
MPX_LANE Bits Min(Bits a, Bits b) { return a < b ? a : b; }
MPX_LANE Bits Max(Bits a, Bits b) { return a < b ? b : a; }
MPX_LANE Bits Abs(Bits a) { return a < 0 ? Sub(0, a) : a; }
MPX_LANE Bits And(Bits a, Bits b) { return a & b; }
MPX_LANE Bits Or(Bits a, Bits b) { return a | b; }
MPX_LANE Bits Xor(Bits a, Bits b) { return a ^ b; }

MPX_LANE Mask And(Mask a, Mask b) { return a && b; }
MPX_LANE Mask Or(Mask a, Mask b) { return a || b; }
MPX_LANE Mask Eq(Bits a, Bits b) { return a == b; }
MPX_LANE Mask Gt(Bits a, Bits b) { return a > b; }
MPX_LANE Mask Lt(Bits a, Bits b) { return a < b; }

MPX_LANE Bits IfThenElse(Mask mask, Bits yes, Bits no) { return mask ? yes : no; }
MPX_LANE Bits IfThenElseZero(Mask mask, Bits yes) { return mask ? yes : 0; }
MPX_LANE Bits IfThenZeroElse(Mask mask, Bits no) { return mask ? 0 : no; }

// NOLINTEND(readability-identifier-naming)

MPX_LANE Bits bits(std::int32_t value) { return value; }
MPX_LANE Floats floats(float value) { return value; }
MPX_LANE Bits as_bits(Floats value) { return __float_as_int(value); }
MPX_LANE Floats as_floats(Bits value) { return __int_as_float(value); }
MPX_LANE Floats to_floats(Bits whole) { return static_cast<Floats>(whole); }
MPX_LANE Mask no_lanes() { return false; }

template <int N>
MPX_LANE Bits shift_left(Bits value) {
  return static_cast<Bits>(static_cast<std::uint32_t>(value) << N);
}
template <int N>
MPX_LANE Bits shift_right(Bits value) {
  return static_cast<Bits>(static_cast<std::uint32_t>(value) >> N);
}

}  // namespace mpx::detail::gpu
