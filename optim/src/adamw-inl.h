// AdamW's arithmetic on one element in each lane, without branches.

#if defined(MPX_OPTIM_ADAMW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_OPTIM_ADAMW_INL_H
#undef MPX_OPTIM_ADAMW_INL_H
#else
#define MPX_OPTIM_ADAMW_INL_H
#endif

#include "coefficients.hpp"
#include "reduce/scaling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// The moments are unrounded when they move the weight. `most` is used only with amsgrad.
template <bool kAmsgrad>
MPX_LANE void adamw(const Coefficients& c, Floats gradient, Floats& weight, Floats& m, Floats& v,
                    Floats& most) {
  const Floats g = Mul(gradient, floats(c.gradient_factor));
  m = Add(Mul(m, floats(c.beta1)), Mul(g, floats(c.one_minus_beta1)));
  v = Add(Mul(v, floats(c.beta2)), Mul(Mul(g, floats(c.one_minus_beta2)), g));
  if constexpr (kAmsgrad) most = as_floats(Max(as_bits(most), as_bits(v)));
  const Floats denominator = Add(Sqrt(kAmsgrad ? most : v), floats(c.eps));
  weight = Sub(Mul(weight, floats(c.decay)), Mul(Div(m, denominator), floats(c.step_size)));
}

// The code of a moment whose scaled magnitude is `size`. A second moment that became zero while the
// first did not would make the next step divide by eps.
template <DType T, bool kIsFirst>
MPX_LANE Bits moment_code(Bits size, Floats moment, Bits counter) {
  const Bits code = Magnitudes<T>::encode_stochastic(size, noise_of(counter));
  return kIsFirst ? with_sign<T>(code, moment) : nonzero_code(code, as_bits(moment));
}

// The master of a weight of type T, which the trainer may have changed.
template <DType T>
MPX_LANE Floats current_master(Floats master, Bits weight_code) {
  Mask ignored = no_lanes();
  const Mask unchanged = Eq(encode<T>(master, ignored), weight_code);
  return as_floats(IfThenElse(unchanged, as_bits(master), as_bits(decode<T>(weight_code))));
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
