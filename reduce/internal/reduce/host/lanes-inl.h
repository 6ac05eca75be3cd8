// The lane types and operations that the arithmetic is written in, for one Highway target.
// A GPU runs the same arithmetic with cuda/lane.cuh, which defines these names for one lane.

#if !defined(MPX_ONE_LANE) && defined(MPX_REDUCE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_LANES_INL_H
#undef MPX_REDUCE_LANES_INL_H
#else
#define MPX_REDUCE_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

#define MPX_LANE HWY_INLINE

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using BitsTag = hn::ScalableTag<std::int32_t>;
using UnsignedTag = hn::ScalableTag<std::uint32_t>;

using Floats = hn::Vec<FloatTag>;
using Bits = hn::Vec<BitsTag>;  // Signed, since not every target compares unsigned lanes.
using Mask = hn::Mask<BitsTag>;

inline constexpr std::size_t kLanes = hn::MaxLanes(FloatTag());

// Min and Max are for Bits alone: on NaNs they differ between targets. Bits wrap around, and Div
// and Sqrt are IEEE's.
using hn::Add, hn::Sub, hn::Mul, hn::Div, hn::Sqrt, hn::Min, hn::Max, hn::Abs;
using hn::And, hn::Or, hn::Xor, hn::Eq, hn::Gt, hn::Lt;
using hn::IfThenElse, hn::IfThenElseZero, hn::IfThenZeroElse;

MPX_LANE Bits bits(std::int32_t value) { return hn::Set(BitsTag(), value); }
MPX_LANE Floats floats(float value) { return hn::Set(FloatTag(), value); }
MPX_LANE Bits as_bits(Floats value) { return hn::BitCast(BitsTag(), value); }
MPX_LANE Floats as_floats(Bits value) { return hn::BitCast(FloatTag(), value); }

MPX_LANE Bits lane_numbers() { return hn::Iota(BitsTag(), 0); }
MPX_LANE Floats to_floats(Bits whole) { return hn::ConvertTo(FloatTag(), whole); }

MPX_LANE Mask no_lanes() { return hn::FirstN(BitsTag(), 0); }
MPX_LANE bool any(Mask mask) { return !hn::AllFalse(BitsTag(), mask); }

// Both shifts fill with zeros.
template <int N>
MPX_LANE Bits shift_left(Bits value) {
  return hn::BitCast(BitsTag(), hn::ShiftLeft<N>(hn::BitCast(UnsignedTag(), value)));
}
template <int N>
MPX_LANE Bits shift_right(Bits value) {
  return hn::BitCast(BitsTag(), hn::ShiftRight<N>(hn::BitCast(UnsignedTag(), value)));
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
