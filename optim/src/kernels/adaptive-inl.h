// The arithmetic of adaptive8 state, on one element in each lane.
//
// A float's bit pattern is nearly linear in its logarithm. So the second moment is quantized to
// evenly spaced bit patterns (the rungs of a Ladder) between a block's smallest and largest
// positive value, and code 0 is zero. The first moment is divided by a power of two near the square
// root of the stored second moment. That ratio is bounded, and is stored as int8 with an amax
// scale.

#if defined(MPX_OPTIM_ADAPTIVE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_OPTIM_ADAPTIVE_INL_H
#undef MPX_OPTIM_ADAPTIVE_INL_H
#else
#define MPX_OPTIM_ADAPTIVE_INL_H
#endif

#include "reduce/scaling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// A second moment's bits, with room to round them up.
MPX_LANE Bits second_size(Floats value) { return Min(as_bits(value), bits(power_bits(127))); }

// It is largest for the least positive size, 0 for zero, and its own inverse.
MPX_LANE Bits smallness(Bits size) { return And(Sub(bits(0), size), bits(kMagnitudeBits)); }

// Code c is the float whose bits are base + (c << shift). A block's scale is the sum of the two.
struct Ladder {
  static constexpr int kShiftBits = 5;
  static constexpr int kLargestShift = 23;  // No step passes a power of two, so none is biased.
  static constexpr int kSteps = 254;
  static constexpr int kUsualSpan = 31 << 23;

  // The scale of the finest ladder that spans a block. Beyond the usual span, sizes below
  // `negligible` are ignored, so that an element whose gradients have stopped costs its neighbours
  // little precision.
  static MPX_LANE Bits scale_for(Bits most_smallness, Bits largest, Bits negligible) {
    const Bits one = bits(1);
    const Bits high = Max(largest, bits(0));
    const Bits low =
        Max(Min(smallness(most_smallness), high), Min(negligible, Sub(high, bits(kUsualSpan))));
    const Bits digits = Sub(shift_right<23>(as_bits(to_floats(Sub(high, low)))), bits(126));
    const Bits least = Max(Sub(digits, bits(8)), bits(kShiftBits));
    const Bits steps = Sub(Add(high, Sub(one << least, one)) >> least, low >> least);
    const Bits shift =
        Min(Add(least, IfThenElseZero(Gt(steps, bits(kSteps)), one)), bits(kLargestShift));
    return Or(Max(Sub(low >> shift, one), bits(0)) << shift, shift);
  }

  static MPX_LANE Ladder of(Bits scale) {
    return {And(scale, bits(-(1 << kShiftBits))), And(scale, bits((1 << kShiftBits) - 1))};
  }

  [[nodiscard]] MPX_LANE Bits step() const { return bits(1) << shift; }

  // The low bits of `noise` are added before they are cut off. Only zero becomes zero.
  [[nodiscard]] MPX_LANE Bits rounded(Bits size, Bits noise) const {
    const Bits raised = Add(Max(size, Add(base, step())), And(noise, Sub(step(), bits(1))));
    return IfThenElseZero(Gt(size, bits(0)), And(raised, Sub(bits(0), step())));
  }
  [[nodiscard]] MPX_LANE Bits code_of(Bits rung) const {
    return Max(Sub(rung, base), bits(0)) >> shift;
  }
  [[nodiscard]] MPX_LANE Bits rung_of(Bits code) const {
    return IfThenElseZero(Gt(code, bits(0)), Add(code << shift, base));
  }

  Bits base;
  Bits shift;
};

// The power of two that stands in for a stored second moment's root, and its inverse.
MPX_LANE Bits half_exponent(Bits rung) { return And(shift_right<1>(rung), bits(127 << 23)); }
MPX_LANE Floats rough_root(Bits rung) {
  return as_floats(Add(half_exponent(rung), bits(power_bits(-63))));
}
MPX_LANE Floats inverse_rough_root(Bits rung) {
  return as_floats(Sub(bits(power_bits(63)), half_exponent(rung)));
}

// For a number from -127 to 127. Added to 384, it has 15 bits after the point.
MPX_LANE Bits stochastic_int8(Floats scaled, Bits noise) {
  const Bits fixed = Add(as_bits(Add(scaled, floats(384))), shift_right<17>(noise));
  return And(Xor(shift_right<15>(fixed), bits(0x80)), bits(0xFF));
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
