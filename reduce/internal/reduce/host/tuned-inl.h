// Faster loads and stores for the common formats. Each gives the bits of the codec it overrides.

#if defined(MPX_REDUCE_TUNED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_TUNED_INL_H
#undef MPX_REDUCE_TUNED_INL_H
#else
#define MPX_REDUCE_TUNED_INL_H
#endif

#include <array>

#include "reduce/host/quad-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// For codes that are known to be finite.
template <DType T>
struct FiniteLoader : Loader<T> {};

#if HWY_TARGET != HWY_SCALAR

// Even and odd elements go to separate vectors, which takes no shuffle in either direction.
struct InterleavedBf16 {
  using Tag = hn::Repartition<std::uint16_t, BitsTag>;
  using Halves = hn::Vec<Tag>;
  static constexpr float kUnit = 1;

  static MPX_LANE Quad load(const std::byte* from) {
    const Bits x = load_codes<4>(from, 0);
    const Bits y = load_codes<4>(from, 1);
    return {as_floats(shift_left<16>(x)), as_floats(And(x, bits(~0xFFFF))),
            as_floats(shift_left<16>(y)), as_floats(And(y, bits(~0xFFFF)))};
  }

  // Rounds two vectors at once, in 16-bit lanes. `size` gets the magnitudes before rounding.
  static MPX_LANE Halves round(Floats even, Floats odd, Halves& size) {
    const auto halves = [](auto vector) HWY_ATTR { return hn::BitCast(Tag(), vector); };
    const Halves upper = hn::OddEven(halves(odd), halves(shift_right<16>(as_bits(even))));
    const Halves lower = hn::OddEven(halves(shift_left<16>(as_bits(odd))), halves(even));
    size = And(upper, hn::Set(Tag(), 0x7FFF));
    // The average's top bit is the carry out of lower + 7FFF + the last bit of upper.
    const Halves average = hn::AverageRound(lower, Or(size, hn::Set(Tag(), 0x7FFE)));
    return Add(upper, hn::ShiftRight<15>(average));
  }

  static MPX_LANE bool store(const Quad& x, std::byte* first, std::byte* second) {
    Halves size_ab;
    Halves size_cd;
    const Halves ab = round(x.a, x.b, size_ab);
    const Halves cd = round(x.c, x.d, size_cd);
    const hn::RebindToSigned<Tag> tag;
    const auto most = Max(hn::BitCast(tag, size_ab), hn::BitCast(tag, size_cd));
    if (!hn::AllFalse(tag, Gt(most, hn::Set(tag, format_of(DType::bf16).largest - 1))))
      return false;
    hn::StoreU(ab, Tag(), as<std::uint16_t>(first));
    hn::StoreU(cd, Tag(), as<std::uint16_t>(first) + 2 * kLanes);
    if (second == nullptr) return true;
    hn::StoreU(ab, Tag(), as<std::uint16_t>(second));
    hn::StoreU(cd, Tag(), as<std::uint16_t>(second) + 2 * kLanes);
    return true;
  }
};

template <>
struct Passage<DType::bf16, DType::bf16> {
  using Load = InterleavedBf16;
  using Store = InterleavedBf16;
};

// Among eight neighbouring hif8 codes, the bf16 codes of their values rise in even steps, once the
// bits of a negative exponent are flipped. So tables of 16 bytes decode them, in 16-bit lanes.
template <>
struct Loader<DType::hif8> {
  using Tag = hn::Repartition<std::uint16_t, BitsTag>;
  using Table = std::array<std::uint8_t, 16>;
  static constexpr float kUnit = 1;
  alignas(16) static constexpr Table kExponents = {104, 127, 128, 126, 129, 130, 125, 124,
                                                   131, 133, 122, 120, 135, 139, 116, 112};
  alignas(16) static constexpr Table kSteps = {128, 16, 16, 16, 16, 16, 16, 16,
                                               32,  32, 32, 32, 64, 64, 64, 64};
  alignas(16) static constexpr Table kFlips = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 0, 0, 6, 6};

  static MPX_LANE hn::Vec<Tag> all(int value) {
    return hn::Set(Tag(), static_cast<std::uint16_t>(value));
  }

  static MPX_LANE hn::Vec<Tag> to_bf16(const std::byte* from) {
    constexpr Format kFormat = format_of(DType::hif8);
    const auto code =
        hn::PromoteTo(Tag(), hn::LoadU(hn::Rebind<std::uint8_t, Tag>(), as<std::uint8_t>(from)));
    const auto size = And(code, all(kFormat.magnitude_mask()));
    const auto index = Or(hn::ShiftRight<3>(size), all(0x8000));  // The upper byte looks up zero.
    const auto entry = [&](const Table& table) HWY_ATTR {
      const hn::Repartition<std::uint8_t, Tag> tag;
      return hn::BitCast(Tag(), hn::TableLookupBytesOr0(hn::LoadDup128(tag, table.data()),
                                                        hn::BitCast(tag, index)));
    };
    auto value = Add(hn::ShiftLeft<7>(entry(kExponents)),
                     Mul(Xor(And(code, all(7)), entry(kFlips)), entry(kSteps)));
    value = IfThenZeroElse(Eq(code, all(0)), value);
    value = IfThenElse(Eq(code, all(kFormat.nan)), all(format_of(DType::bf16).nan), value);
    value = IfThenElse(Eq(size, all(kFormat.inf)), all(format_of(DType::bf16).inf), value);
    return Or(value, hn::ShiftLeft<8>(Xor(code, size)));
  }

  static MPX_LANE Quad load(const std::byte* from) {
    const hn::Half<Tag> half;
    const auto widen = [](auto codes) HWY_ATTR {
      return as_floats(shift_left<16>(hn::PromoteTo(BitsTag(), codes)));
    };
    const auto ab = to_bf16(from);
    const auto cd = to_bf16(from + kQuad / 2);
    return {widen(hn::LowerHalf(half, ab)), widen(hn::UpperHalf(half, ab)),
            widen(hn::LowerHalf(half, cd)), widen(hn::UpperHalf(half, cd))};
  }
};

#endif

// Elsewhere Highway emulates the fp16 conversions, and loses inf and NaN.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON)

using HalfTag = hn::Rebind<hwy::float16_t, FloatTag>;
using WordTag = hn::Repartition<std::int16_t, BitsTag>;  // Two vectors' worth of 16-bit lanes.
using Words = hn::Vec<WordTag>;

// Half `index` of a quad of bytes, sign-extended.
MPX_LANE Words load_bytes(const std::byte* from, std::size_t index) {
  const hn::Rebind<std::int8_t, WordTag> tag;
  return hn::PromoteTo(WordTag(), hn::LoadU(tag, as<std::int8_t>(from) + index * 2 * kLanes));
}

template <>
struct Loader<DType::fp16> {
  static constexpr float kUnit = 1;
  static MPX_LANE Floats load(const std::byte* from, std::size_t index) {
    const hn::Half<WordTag> tag;
    const auto codes = hn::LoadU(tag, as<std::int16_t>(from) + index * kLanes);
    return hn::PromoteTo(FloatTag(), hn::BitCast(HalfTag(), codes));
  }
  static MPX_LANE Quad load(const std::byte* from) {
    return {load(from, 0), load(from, 1), load(from, 2), load(from, 3)};
  }
};

template <>
struct Storer<DType::fp16> {
  static constexpr float kUnit = 1;
  static MPX_LANE void store(Floats x, std::size_t index, std::byte* first, std::byte* second) {
    const hn::Half<WordTag> tag;
    const auto codes = hn::BitCast(tag, hn::DemoteTo(HalfTag(), x));
    hn::StoreU(codes, tag, as<std::int16_t>(first) + index * kLanes);
    if (second != nullptr) hn::StoreU(codes, tag, as<std::int16_t>(second) + index * kLanes);
  }
  static MPX_LANE bool store(const Quad& x, std::byte* first, std::byte* second) {
    if (!in_range<DType::fp16>(x)) return false;
    store(x.a, 0, first, second);
    store(x.b, 1, first, second);
    store(x.c, 2, first, second);
    store(x.d, 3, first, second);
    return true;
  }
};

// Reads the lanes of `low` and then of `high` as fp16.
MPX_LANE Quad widen_halves(Words low, Words high) {
  HWY_ALIGN std::array<std::int16_t, kQuad> halves;
  hn::Store(low, WordTag(), halves.data());
  hn::Store(high, WordTag(), halves.data() + kQuad / 2);
#if HWY_ARCH_X86
  // From a register the conversion needs the one port that crosses lanes. From memory it does not.
  asm("" : "+m"(halves));
#endif
  return Loader<DType::fp16>::load(reinterpret_cast<const std::byte*>(halves.data()));
}

// An e5m2 code is the upper byte of an fp16 code.
template <>
struct Loader<DType::e5m2> {
  static constexpr float kUnit = 1;
  static MPX_LANE Quad load(const std::byte* from) {
    return widen_halves(hn::ShiftLeft<8>(load_bytes(from, 0)),
                        hn::ShiftLeft<8>(load_bytes(from, 1)));
  }
};

// An e4m3fn code, moved up by 7 bits, is the fp16 code of its value over 256, subnormals too.
template <>
struct Loader<DType::e4m3fn> {
  static constexpr float kUnit = 256;
  static MPX_LANE Words to_fp16(Words code) {
    // Bit 14 holds a copy of the sign. One more in the last place flips it for NaN alone, so the
    // exclusive or clears it for a number, and sets it, which makes an fp16 NaN, for NaN.
    const Words moved = hn::ShiftLeft<7>(code);
    return Xor(moved, And(Add(moved, hn::Set(WordTag(), 0x80)), hn::Set(WordTag(), 0x4000)));
  }
  static MPX_LANE Quad load(const std::byte* from) {
    return widen_halves(to_fp16(load_bytes(from, 0)), to_fp16(load_bytes(from, 1)));
  }
};

template <>
struct FiniteLoader<DType::e4m3fn> {
  static MPX_LANE Words to_fp16(Words code) {
    return And(hn::ShiftLeft<7>(code), hn::Set(WordTag(), ~0x4000));
  }
  static MPX_LANE Quad load(const std::byte* from) {
    return widen_halves(to_fp16(load_bytes(from, 0)), to_fp16(load_bytes(from, 1)));
  }
};

#endif

#ifdef MPX_X86

// Narrows to an 8-bit format whose codes are fp16 codes without their last kDropped bits.
//
// Rounding to fp16 first would round twice. But the fp16 codes below and above a value add up to
// twice the lower, plus one if the value lies between them, and that is all that rounding needs to
// know. The two signs carry out of the sum.
template <DType T>
struct StorerThroughFp16 {
  static constexpr float kUnit = Loader<T>::kUnit;
  static constexpr int kDropped = format_of(DType::fp16).mantissa_bits - format_of(T).mantissa_bits;

  template <int kMode>
  static MPX_LANE packing::Words to_fp16(Floats low, Floats high) {
    using Half = hn::Vec<hn::Half<packing::WordTag>>;
    return hn::Combine(packing::WordTag(), Half{MPX_X86(cvtps_ph)(high.raw, kMode)},
                       Half{MPX_X86(cvtps_ph)(low.raw, kMode)});
  }

  static MPX_LANE packing::Words round(packing::Words doubled) {
    const auto bias = hn::OrAnd(packing::words((1 << kDropped) - 2),
                                hn::ShiftRight<kDropped + 1>(doubled), packing::words(1));
    return hn::ShiftRight<kDropped>(hn::AverageRound(doubled, bias));
  }

  static MPX_LANE bool store(const Quad& x, std::byte* first, std::byte* second) {
    const auto down_ab = to_fp16<_MM_FROUND_TO_NEG_INF>(x.a, x.b);
    const auto down_cd = to_fp16<_MM_FROUND_TO_NEG_INF>(x.c, x.d);
    const auto sizes = packing::pack(round(Add(down_ab, to_fp16<_MM_FROUND_TO_POS_INF>(x.a, x.b))),
                                     round(Add(down_cd, to_fp16<_MM_FROUND_TO_POS_INF>(x.c, x.d))));
    if (packing::any_above(sizes, format_of(T).largest)) return false;
    const auto codes =
        packing::in_order<2>(packing::with_signs(sizes, packing::pack_signed(down_ab, down_cd)));
    packing::store(codes, first);
    if (second != nullptr) packing::store(codes, second);
    return true;
  }
};

template <>
struct Storer<DType::e4m3fn> : StorerThroughFp16<DType::e4m3fn> {};
template <>
struct Storer<DType::e5m2> : StorerThroughFp16<DType::e5m2> {};

#endif

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
