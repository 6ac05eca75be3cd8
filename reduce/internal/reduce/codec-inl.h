// Every format's conversions to and from fp32, and the order of max and min, without branches.
// A code is an element's bits in the low end of a lane.

#if defined(MPX_REDUCE_CODEC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_CODEC_INL_H
#undef MPX_REDUCE_CODEC_INL_H
#else
#define MPX_REDUCE_CODEC_INL_H
#endif

#include <bit>
#include <cstdint>

#include "reduce/formats.hpp"
#include "reduce/host/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

inline constexpr std::int32_t kMagnitudeBits = 0x7FFFFFFF;
inline constexpr std::int32_t kInfBits = format_of(DType::fp32).inf;
inline constexpr std::int32_t kNanBits = format_of(DType::fp32).nan;

// The fp32 bits of 2^exponent.
constexpr std::int32_t power_bits(int exponent) { return (exponent + 127) << 23; }

MPX_LANE Bits magnitude(Floats value) { return And(as_bits(value), bits(kMagnitudeBits)); }
MPX_LANE Mask not_finite(Floats value) { return Gt(magnitude(value), bits(kInfBits - 1)); }

// The finite, non-negative part of a format. kLargest is the fp32 bits of its largest value, and
// kTooLarge those of a power of two that overflows. decode() and encode() map between codes and
// fp32 bits; encode() takes at most kTooLarge, and overflowed() judges its argument and result.
// round() is decode(encode()), and takes at most kLargest. So does encode_stochastic(). That rounds
// up with a probability that is the value's distance from the code below, and reads `noise` as a
// uniform fraction, from its top bit down.
template <DType T, Layout = format_of(T).layout>
struct Magnitudes;

template <DType T>
struct Magnitudes<T, Layout::binary> {
  static constexpr Format kFormat = format_of(T);
  static constexpr int kDropped = 23 - kFormat.mantissa_bits;
  static constexpr std::int32_t kRebias = power_bits(-kFormat.bias);
  static constexpr std::int32_t kSmallestNormal = power_bits(1 - kFormat.bias);
  static constexpr auto kLargest = std::bit_cast<std::int32_t>(largest_value(T));
  static constexpr std::int32_t kTooLarge = (kLargest & kInfBits) + (1 << 23);

  static MPX_LANE Bits decode(Bits code) {
    const Bits normal = Add(shift_left<kDropped>(code), bits(kRebias));
    if constexpr (kRebias == 0) return normal;
    // A subnormal read as a normal has gained a leading one. Doubling it and taking the smallest
    // normal away undoes that, and can only increase a value that was normal.
    const Floats doubled = as_floats(Add(normal, bits(1 << 23)));
    return Min(normal, as_bits(Sub(doubled, as_floats(bits(kSmallestNormal)))));
  }

  static MPX_LANE Bits binade_of(Bits value) {
    return Max(And(value, bits(kInfBits)), bits(kSmallestNormal));
  }

  static MPX_LANE Bits encode(Bits value) {
    if constexpr (kDropped == 0) {
      return value;
    } else if constexpr (kRebias == 0) {
      const Bits odd = And(shift_right<kDropped>(value), bits(1));
      return shift_right<kDropped>(Add(Add(value, odd), bits((1 << (kDropped - 1)) - 1)));
    } else {
      // Adding a power of two whose last place is the format's makes the adder round, subnormals
      // too. The sum's low bits are then the significand, whose carry runs into the exponent.
      const Bits binade = binade_of(value);
      const Bits anchor = Add(binade, bits(kDropped << 23));
      const Bits significand = Sub(as_bits(Add(as_floats(value), as_floats(anchor))), anchor);
      return Add(significand, shift_right<kDropped>(Sub(binade, bits(kSmallestNormal))));
    }
  }

  static MPX_LANE Bits round(Bits value) {
    if constexpr (kRebias == 0) return shift_left<kDropped>(encode(value));
    const Floats anchor = as_floats(Add(binade_of(value), bits(kDropped << 23)));
    return as_bits(Sub(Add(as_floats(value), anchor), anchor));
  }

  // The stochastic code plus this is what biased_stochastic() gives.
  static constexpr std::int32_t kCodeBias = kRebias == 0 ? 0 : kSmallestNormal >> kDropped;

  static MPX_LANE Bits biased_stochastic(Bits value, Bits noise) {
    // This doubles a normal value, and lifts a subnormal into the binade below those.
    const Floats lifted = Add(as_floats(value), as_floats(Max(value, bits(kSmallestNormal))));
    return shift_right<kDropped>(
        Add(kRebias == 0 ? value : as_bits(lifted), shift_right<32 - kDropped>(noise)));
  }

  static MPX_LANE Bits encode_stochastic(Bits value, Bits noise) {
    return Sub(biased_stochastic(value, noise), bits(kCodeBias));
  }

  static MPX_LANE Mask overflowed(Bits /*value*/, Bits code) {
    return Gt(code, bits(kFormat.largest));
  }
};

template <DType T>
struct Magnitudes<T, Layout::binary_fp16> : Magnitudes<T, Layout::binary> {
  static_assert(format_of(T).bias == format_of(DType::fp16).bias);

  static MPX_LANE Bits encode(Bits value) {
    constexpr int kExtra = format_of(DType::fp16).mantissa_bits - format_of(T).mantissa_bits;
    const Bits half = Magnitudes<DType::fp16>::encode(value);
    return shift_right<kExtra>(Add(half, bits(1 << (kExtra - 1))));
  }

  static MPX_LANE Bits round(Bits value) {
    return Magnitudes<T, Layout::binary>::decode(encode(value));
  }
};

// A HiFloat8 code is a prefix, the exponent's sign, its size without the leading one, and the
// mantissa. Codes from 60 hold sizes 8 to 15 and one mantissa bit; from 40, 4 to 7 and two; from
// 20, 2 to 3 and three; from 10, size 1; from 08, size 0. Codes 1 to 7 are 2^-22 to 2^-16.
template <DType T>
struct Magnitudes<T, Layout::tapered> {
  static constexpr std::int32_t kSmallest = power_bits(-22);
  static constexpr auto kLargest = std::bit_cast<std::int32_t>(largest_value(T));
  static constexpr std::int32_t kTooLarge = power_bits(16);

  static MPX_LANE Bits decode(Bits code) {
    // The exponent's size, in fp32's exponent field, with the mantissa below it.
    const Bits low = And(code, bits(0x0F));
    const Bits lowest = shift_left<20>(And(code, bits(0x07)));
    Bits fields = Or(lowest, IfThenElseZero(Gt(code, bits(0x0F)), bits(1 << 23)));
    fields = IfThenElse(Gt(code, bits(0x1F)), shift_left<20>(Or(low, bits(0x10))), fields);
    fields = IfThenElse(Gt(code, bits(0x3F)), shift_left<21>(Or(low, bits(0x10))), fields);
    fields = IfThenElse(Gt(code, bits(0x5F)), shift_left<22>(Or(low, bits(0x10))), fields);
    const Bits sign_bit = IfThenElse(Gt(code, bits(0x1F)), bits(0x10), bits(0x08));
    const Bits size = And(fields, bits(kInfBits));
    const Bits down = IfThenZeroElse(Eq(And(code, sign_bit), bits(0)), Add(size, size));
    const Bits normal = Sub(Add(fields, bits(power_bits(0))), down);
    const Bits subnormal = Add(shift_left<23>(code), bits(power_bits(-23)));
    return IfThenZeroElse(Eq(code, bits(0)), IfThenElse(Lt(code, bits(8)), subnormal, normal));
  }

  // The last place that the format keeps of `value`, as a bit of its fp32 mantissa.
  static MPX_LANE Bits last_place(Bits value) {
    const Bits size = Abs(Sub(shift_right<23>(value), bits(127)));
    Bits place = IfThenElse(Gt(size, bits(3)), bits(1 << 21), bits(1 << 20));
    place = IfThenElse(Gt(size, bits(7)), bits(1 << 22), place);
    return IfThenElse(Gt(size, bits(15)), bits(1 << 23), place);
  }

  // Rounds towards zero, but never to it.
  static MPX_LANE Bits truncate(Bits value) {
    const Bits exponent = Sub(shift_right<23>(value), bits(127));
    const Bits size = Abs(exponent);
    const Bits fields = Or(shift_left<23>(size), And(value, bits((1 << 23) - 1)));
    const Bits down = IfThenElseZero(Lt(exponent, bits(0)), bits(0x10));
    Bits code = Add(shift_right<20>(fields), bits(0x10));
    code = IfThenElse(Gt(size, bits(3)), Add(shift_right<21>(fields), bits(0x30)), code);
    code = IfThenElse(Gt(size, bits(7)), Add(shift_right<22>(fields), bits(0x50)), code);
    const Bits near_one = Add(Add(shift_right<20>(fields), bits(0x08)), shift_right<1>(down));
    code = IfThenElse(Lt(size, bits(2)), near_one, Or(code, down));
    return IfThenElse(Lt(exponent, bits(-15)), Max(Add(exponent, bits(23)), bits(1)), code);
  }

  static MPX_LANE Bits encode(Bits value) {
    // After a carry the mantissa is under half a place, so what the next binade keeps is zero.
    const Bits code = truncate(Add(value, shift_right<1>(last_place(value))));
    return IfThenZeroElse(Lt(value, bits(power_bits(-23))), code);
  }

  static MPX_LANE Bits round(Bits value) {
    const Bits place = last_place(value);
    const Bits kept = And(Add(value, shift_right<1>(place)), Sub(bits(0), place));
    return IfThenZeroElse(Lt(value, bits(power_bits(-23))), Max(kept, bits(kSmallest)));
  }

  static MPX_LANE Bits encode_stochastic(Bits value, Bits noise) {
    const Bits fraction = shift_right<9>(noise);
    const Bits below = Sub(last_place(value), bits(1));
    const Bits sum = Add(value, And(fraction, below));
    // Below the smallest value, adding it puts the share of it into the mantissa.
    const Bits share =
        Sub(as_bits(Add(as_floats(value), as_floats(bits(kSmallest)))), bits(kSmallest));
    return IfThenElse(Lt(value, bits(kSmallest)), shift_right<23>(Add(share, fraction)),
                      truncate(Xor(sum, And(sum, below))));
  }

  static MPX_LANE Mask overflowed(Bits value, Bits /*code*/) {
    return Gt(value, bits(kLargest + (1 << 21) - 1));
  }
};

// Exact. A NaN's sign and payload are unspecified.
template <DType T>
MPX_LANE Floats decode(Bits code) {
  constexpr Format kFormat = format_of(T);
  constexpr int kToTop = 31 - kFormat.sign_bit();
  if constexpr (kFormat.bias == 127) return as_floats(shift_left<kToTop>(code));

  const Bits size = And(code, bits(kFormat.magnitude_mask()));
  Bits value = Magnitudes<T>::decode(size);
  if constexpr (!kFormat.has_negative_zero()) {
    value = IfThenElse(Eq(code, bits(kFormat.nan)), bits(kNanBits), value);
  } else if constexpr (kFormat.nan != kNoCode) {
    value = IfThenElse(Gt(size, bits(kFormat.largest)), bits(kNanBits), value);
  }
  if constexpr (kFormat.inf != kNoCode) {
    value = IfThenElse(Eq(size, bits(kFormat.inf)), bits(kInfBits), value);
  }
  return as_floats(Or(value, shift_left<kToTop>(Xor(code, size))));
}

// Gives `code`, the code of a magnitude, the sign of `value`.
template <DType T>
MPX_LANE Bits with_sign(Bits code, Floats value) {
  constexpr Format kFormat = format_of(T);
  const Bits sign = shift_right<31 - kFormat.sign_bit()>(Xor(as_bits(value), magnitude(value)));
  if constexpr (kFormat.has_negative_zero()) return Or(code, sign);
  return IfThenZeroElse(Eq(code, bits(0)), Or(code, sign));
}

// For a value whose magnitude is at most Magnitudes<T>::kLargest.
template <DType T>
MPX_LANE Bits encode_in_range(Floats value) {
  // With fp32's exponent field, the sign moves down with the rest.
  if constexpr (format_of(T).bias == 127) return Magnitudes<T>::encode(as_bits(value));
  return with_sign<T>(Magnitudes<T>::encode(magnitude(value)), value);
}

// Likewise, decode(encode_in_range()).
template <DType T>
MPX_LANE Floats round_in_range(Floats value) {
  if constexpr (format_of(T).bias == 127) return as_floats(Magnitudes<T>::round(as_bits(value)));
  const Bits size = Magnitudes<T>::round(magnitude(value));
  const Bits rounded = Or(size, And(as_bits(value), bits(~kMagnitudeBits)));
  if constexpr (format_of(T).has_negative_zero()) return as_floats(rounded);
  return as_floats(IfThenZeroElse(Eq(size, bits(0)), rounded));
}

// For any value. Adds to `flagged` the lanes that are inf or NaN or overflow.
template <DType T>
MPX_LANE Bits encode(Floats value, Mask& flagged) {
  constexpr Format kFormat = format_of(T);
  const Bits size = magnitude(value);
  const Bits bounded = Min(size, bits(Magnitudes<T>::kTooLarge));
  const Bits rounded = Magnitudes<T>::encode(bounded);
  const Mask over = Magnitudes<T>::overflowed(bounded, rounded);
  flagged = Or(flagged, over);

  constexpr bool kHasInf = kFormat.inf != kNoCode;
  constexpr bool kHasNan = kFormat.nan != kNoCode;
  const Bits code = IfThenElse(over, bits(kHasInf ? kFormat.inf : kFormat.largest), rounded);
  const Mask to_nan = Gt(size, bits(kHasNan && !kHasInf ? kInfBits - 1 : kInfBits));
  return IfThenElse(to_nan, bits(kHasNan ? kFormat.nan : kFormat.largest),
                    with_sign<T>(code, value));
}

// The larger or the smaller of two values, with -0 below +0. NaN if either is.
template <bool kLarger>
MPX_LANE Floats extreme(Floats a, Floats b) {
  // As integers, floats are in order unless both are negative, when the order is reversed.
  const Bits x = as_bits(a);
  const Bits y = as_bits(b);
  const Mask reversed = Lt(And(x, y), bits(0));
  const Bits chosen = kLarger ? IfThenElse(reversed, Min(x, y), Max(x, y))
                              : IfThenElse(reversed, Max(x, y), Min(x, y));
  const Mask nan = Gt(Max(magnitude(a), magnitude(b)), bits(kInfBits));
  return as_floats(IfThenElse(nan, bits(kNanBits), chosen));
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
