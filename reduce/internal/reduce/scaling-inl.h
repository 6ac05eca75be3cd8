// The arithmetic of scaled values, without branches: a block's factors, and its encoding and
// decoding. An amax or a scale is passed as its fp32 bits.

#if defined(MPX_REDUCE_SCALING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_SCALING_INL_H
#undef MPX_REDUCE_SCALING_INL_H
#else
#define MPX_REDUCE_SCALING_INL_H
#endif

#include <cstdint>

#include "reduce/codec-inl.h"
#include "reduce/host/quantizer.hpp"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

inline constexpr std::int32_t kMxNan = 0xFF;

// A value is multiplied by `first` and then by `second`, and its magnitude is then at most `limit`.
// One factor would overflow or lose bits for a block near either end of fp32's range.
struct Factors {
  Floats first;
  Floats second;
  Bits limit;

  [[nodiscard]] MPX_LANE Floats product(Floats value) const {
    return Mul(Mul(value, first), second);
  }
  [[nodiscard]] MPX_LANE Factors times(float more) const {
    return {first, Mul(second, floats(more)), limit};
  }
  [[nodiscard]] MPX_LANE Bits size(Floats value) const {
    return Min(magnitude(product(value)), limit);
  }
};

MPX_LANE Floats copy_sign(Bits size, Floats sign) {
  return as_floats(Or(size, And(as_bits(sign), bits(~kMagnitudeBits))));
}

// What to add to an exponent field, to bring a scale within 2^64 of 1.
MPX_LANE Bits range_shift(Bits scale) {
  const Bits up = IfThenElseZero(Lt(scale, bits(power_bits(-64))), bits(64 << 23));
  return IfThenElse(Gt(scale, bits(power_bits(64))), bits(-(64 << 23)), up);
}

// What is stored for a block whose largest magnitude is `amax`.
MPX_LANE Bits amax_scale(Bits amax) {
  return IfThenElse(Lt(amax, bits(kInfBits)), amax, bits(kNanBits));
}

MPX_LANE Factors amax_encoding(Bits amax, float target) {
  const Floats k = as_floats(Add(bits(power_bits(0)), range_shift(amax)));
  const Mask usable = And(Gt(amax, bits(0)), Lt(amax, bits(kInfBits)));
  const Bits quotient = as_bits(Div(floats(target), Mul(as_floats(amax), k)));
  return {k, as_floats(IfThenElseZero(usable, quotient)), as_bits(floats(target))};
}

MPX_LANE Factors amax_decoding(Bits amax, float target) {
  const Bits shift = range_shift(amax);
  const Floats k = as_floats(Add(bits(power_bits(0)), shift));
  return {Div(Mul(as_floats(amax), k), floats(target)), as_floats(Sub(bits(power_bits(0)), shift)),
          amax};
}

// ceil(log2(amax / largest)) + 127, or the difference of their exponents by the floor rule.
MPX_LANE Bits mx_scale(Bits amax, float largest, bool floor) {
  constexpr std::int32_t kMantissa = (1 << 23) - 1;
  const Bits top = as_bits(floats(largest));
  const Bits carry = floor ? bits(0) : Sub(bits(kMantissa), And(top, bits(kMantissa)));
  const Bits difference = Sub(shift_right<23>(Add(amax, carry)), shift_right<23>(top));
  return IfThenElse(Lt(amax, bits(kInfBits)), Max(Add(difference, bits(127)), bits(0)),
                    bits(kMxNan));
}

MPX_LANE Factors mx_encoding(Bits byte, float largest) {
  return {floats(1), as_floats(shift_left<23>(Max(Sub(bits(254), byte), bits(0)))),
          as_bits(floats(largest))};
}

MPX_LANE Factors mx_decoding(Bits byte) {
  const Bits scale = shift_left<23>(byte);
  const Bits shift = range_shift(scale);
  const Mask nan = Eq(byte, bits(kMxNan));
  return {as_floats(IfThenElse(nan, bits(kNanBits), Add(scale, shift))),
          as_floats(Sub(bits(power_bits(0)), shift)),
          IfThenElse(nan, bits(kNanBits), bits(kInfBits - 1))};
}

// The nearest code of a magnitude that is in range.
template <DType T>
MPX_LANE Bits nearest_code(Bits size) {
  if constexpr (T == kInt8) {
    // From 2^23 on, the adder rounds to whole numbers.
    return Sub(as_bits(Add(as_floats(size), floats(0x1p23F))), bits(power_bits(23)));
  } else {
    return Magnitudes<T>::encode(size);
  }
}

template <DType T>
MPX_LANE Bits signed_code(Bits code, Floats sign) {
  if constexpr (T == kInt8) {
    return IfThenElse(Lt(as_bits(sign), bits(0)), And(Sub(bits(0), code), bits(0xFF)), code);
  } else {
    return with_sign<T>(code, sign);
  }
}

MPX_LANE Floats int8_value(Bits code) { return to_floats(Sub(Xor(code, bits(0x80)), bits(0x80))); }

// Code 1 is the smallest in every format.
MPX_LANE Bits nonzero_code(Bits code, Bits size) { return Max(code, Min(size, bits(1))); }

// An element's code, rounded stochastically. Unless `kSigned`, the value is not negative, and only
// zero becomes zero.
template <DType T, bool kSigned>
MPX_LANE Bits stochastic_code(const Factors& factors, Floats value, Bits noise) {
  const Bits code = Magnitudes<T>::encode_stochastic(factors.size(value), noise);
  return kSigned ? with_sign<T>(code, value) : nonzero_code(code, as_bits(value));
}

// `value` times `scale`, at most `largest` in magnitude. inf and NaN stay.
MPX_LANE Floats saturated(Floats value, Floats scale, Bits largest) {
  const Floats limited = copy_sign(Min(magnitude(Mul(value, scale)), largest), value);
  return as_floats(IfThenElse(not_finite(value), as_bits(value), as_bits(limited)));
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
