// AdamW's arithmetic on one element in each lane, without branches.

#if defined(MPX_OPTIM_ADAMW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_OPTIM_ADAMW_INL_H
#undef MPX_OPTIM_ADAMW_INL_H
#else
#define MPX_OPTIM_ADAMW_INL_H
#endif

#include "kernels/coefficients.hpp"
#include "reduce/scaling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// A stored moment is decayed as it is decoded, by a beta that is folded into its block's factors.
MPX_LANE Floats next_first(const Coefficients& c, Floats decayed, Floats gradient) {
  return Add(decayed, Mul(gradient, floats(c.into_first)));
}

MPX_LANE Floats next_second(const Coefficients& c, Floats decayed, Floats gradient) {
  const Floats root = Mul(gradient, floats(c.into_second));
  return Add(decayed, Mul(root, root));
}

// Neither is negative.
MPX_LANE Floats larger(Floats a, Floats b) { return as_floats(Max(as_bits(a), as_bits(b))); }

// `first` and the second moment under `root` are not rounded yet.
MPX_LANE Floats next_weight(const Coefficients& c, Floats weight, Floats first, Floats root) {
  const Floats ratio = Div(first, Add(root, floats(c.eps)));
  return Sub(Mul(weight, floats(c.decay)), Mul(ratio, floats(c.step_size)));
}

// The master of a weight of type T, which the trainer may have changed.
template <DType T>
MPX_LANE Floats current_master(Floats master, Bits weight_code) {
  Mask ignored = no_lanes();
  const Mask unchanged = Eq(encode<T>(master, ignored), weight_code);
  return as_floats(IfThenElse(unchanged, as_bits(master), as_bits(decode<T>(weight_code))));
}

// A remainder is how many fp32 steps a master lies beyond its bf16 weight, as an int16. It stays
// under half a bf16 step, so that even an edited weight is its master's rounded value. A master
// exactly between two weights therefore moves by one step.
MPX_LANE Bits remainder_of(Floats master, Bits weight_code) {
  const Bits beyond = Sub(as_bits(master), shift_left<16>(weight_code));
  return And(Max(Min(beyond, bits(0x7FFF)), bits(-0x7FFF)), bits(0xFFFF));
}

MPX_LANE Floats joined_master(Bits weight_code, Bits remainder) {
  const Floats weight = as_floats(shift_left<16>(weight_code));
  const Bits beyond = shift_left<16>(remainder) >> bits(16);
  return copy_sign(Max(Add(magnitude(weight), beyond), bits(0)), weight);
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
