// Loading and storing four vectors of elements at a time, with the processor's own conversions
// where they give the codecs' bits.

#if defined(MPX_REDUCE_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_BLOCK_INL_H
#undef MPX_REDUCE_BLOCK_INL_H
#else
#define MPX_REDUCE_BLOCK_INL_H
#endif

#include <cstddef>
#include <cstdint>

#include "reduce/codec-inl.h"

// Elsewhere Highway emulates the fp16 conversions, and loses inf and NaN.
#undef MPX_HARDWARE_FP16
#define MPX_HARDWARE_FP16 \
  ((HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON))

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

inline constexpr std::size_t kBlock = 4 * kLanes;

template <class V>
struct Four {
  V a, b, c, d;
};
using Block = Four<Floats>;
using Codes = Four<Bits>;

template <class T>
MPX_LANE const T* as(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}
template <class T>
MPX_LANE T* as(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

MPX_LANE Block operator+(const Block& x, const Block& y) {
  return {Add(x.a, y.a), Add(x.b, y.b), Add(x.c, y.c), Add(x.d, y.d)};
}
MPX_LANE Block operator*(const Block& x, Floats y) {
  return {Mul(x.a, y), Mul(x.b, y), Mul(x.c, y), Mul(x.d, y)};
}

// The fp32 bits of the largest magnitude in each lane. NaN counts as larger than inf.
MPX_LANE Bits largest_magnitude(const Block& x) {
  return Max(Max(magnitude(x.a), magnitude(x.b)), Max(magnitude(x.c), magnitude(x.d)));
}

// Vector `index` of the block at `from`.
template <std::size_t kWidth>
MPX_LANE Bits load_codes(const std::byte* from, std::size_t index) {
  using Element = hwy::UnsignedFromSize<kWidth>;
  const auto codes = hn::LoadU(hn::Rebind<Element, BitsTag>(), as<Element>(from) + index * kLanes);
  if constexpr (kWidth == 4) {
    return hn::BitCast(BitsTag(), codes);
  } else {
    return hn::PromoteTo(BitsTag(), codes);
  }
}

template <std::size_t kWidth>
MPX_LANE void store_codes(Bits codes, std::byte* to, std::size_t index) {
  using Element = hwy::UnsignedFromSize<kWidth>;
  const hn::Rebind<Element, BitsTag> tag;
  if constexpr (kWidth == 4) {
    hn::StoreU(hn::BitCast(tag, codes), tag, as<Element>(to) + index * kLanes);
  } else {
    const auto narrow = hn::TruncateTo(tag, hn::BitCast(UnsignedTag(), codes));
    hn::StoreU(narrow, tag, as<Element>(to) + index * kLanes);
  }
}

template <std::size_t kWidth>
MPX_LANE void store_codes(const Codes& codes, std::byte* to) {
#if HWY_TARGET == HWY_AVX2
  // AVX2 narrows only within each half of a vector, so it pays to narrow several at once.
  if constexpr (kWidth < 4) {
    const __m256i ab = _mm256_packus_epi32(codes.a.raw, codes.b.raw);
    const __m256i cd = _mm256_packus_epi32(codes.c.raw, codes.d.raw);
    if constexpr (kWidth == 2) {
      _mm256_storeu_si256(as<__m256i>(to), _mm256_permute4x64_epi64(ab, 0xD8));
      _mm256_storeu_si256(as<__m256i>(to) + 1, _mm256_permute4x64_epi64(cd, 0xD8));
    } else {
      const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
      _mm256_storeu_si256(as<__m256i>(to),
                          _mm256_permutevar8x32_epi32(_mm256_packus_epi16(ab, cd), order));
    }
    return;
  }
#endif
  store_codes<kWidth>(codes.a, to, 0);
  store_codes<kWidth>(codes.b, to, 1);
  store_codes<kWidth>(codes.c, to, 2);
  store_codes<kWidth>(codes.d, to, 3);
}

// load() gives the block's values divided by kUnit, a power of two. The division is exact, and
// callers fold kUnit into a product that they compute anyway.
template <DType T>
struct Loader {
  static constexpr float kUnit = 1;
  static MPX_LANE Block load(const std::byte* from) {
    return {decode<T>(load_codes<width(T)>(from, 0)), decode<T>(load_codes<width(T)>(from, 1)),
            decode<T>(load_codes<width(T)>(from, 2)), decode<T>(load_codes<width(T)>(from, 3))};
  }
};

// store() takes values that are in range.
template <DType T>
struct Storer {
  static MPX_LANE void store(const Block& x, std::byte* to) {
    store_codes<width(T)>({encode_in_range<T>(x.a), encode_in_range<T>(x.b),
                           encode_in_range<T>(x.c), encode_in_range<T>(x.d)},
                          to);
  }
};

#if MPX_HARDWARE_FP16

using HalfTag = hn::Rebind<hwy::float16_t, FloatTag>;
using WordTag = hn::Repartition<std::int16_t, BitsTag>;  // Two vectors' worth of 16-bit lanes.
using Words = hn::Vec<WordTag>;

// Reads the lanes of `low` and then of `high` as fp16.
MPX_LANE Block widen_halves(Words low, Words high) {
  const hn::Half<WordTag> half;
  return {hn::PromoteTo(FloatTag(), hn::BitCast(HalfTag(), hn::LowerHalf(half, low))),
          hn::PromoteTo(FloatTag(), hn::BitCast(HalfTag(), hn::UpperHalf(half, low))),
          hn::PromoteTo(FloatTag(), hn::BitCast(HalfTag(), hn::LowerHalf(half, high))),
          hn::PromoteTo(FloatTag(), hn::BitCast(HalfTag(), hn::UpperHalf(half, high)))};
}

// Half `index` of a block of bytes, sign-extended.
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
  static MPX_LANE Block load(const std::byte* from) {
    return {load(from, 0), load(from, 1), load(from, 2), load(from, 3)};
  }
};

template <>
struct Storer<DType::fp16> {
  static MPX_LANE void store(Floats x, std::byte* to, std::size_t index) {
    const hn::Half<WordTag> tag;
    hn::StoreU(hn::BitCast(tag, hn::DemoteTo(HalfTag(), x)), tag,
               as<std::int16_t>(to) + index * kLanes);
  }
  static MPX_LANE void store(const Block& x, std::byte* to) {
    store(x.a, to, 0);
    store(x.b, to, 1);
    store(x.c, to, 2);
    store(x.d, to, 3);
  }
};

// An e5m2 code is the upper byte of an fp16 code.
template <>
struct Loader<DType::e5m2> {
  static constexpr float kUnit = 1;
  static MPX_LANE Block load(const std::byte* from) {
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
  static MPX_LANE Block load(const std::byte* from) {
    return widen_halves(to_fp16(load_bytes(from, 0)), to_fp16(load_bytes(from, 1)));
  }
};

#endif  // MPX_HARDWARE_FP16

// The load and the store of a pass from In to Out. The two may agree on any order of the lanes.
template <DType In, DType Out>
struct Passage : Loader<In>, Storer<Out> {};

#if HWY_TARGET != HWY_SCALAR

// Even and odd elements go to separate vectors, which takes no shuffle in either direction.
template <>
struct Passage<DType::bf16, DType::bf16> {
  static constexpr float kUnit = 1;
  static constexpr std::int32_t kUpper = ~0xFFFF;

  static MPX_LANE Block load(const std::byte* from) {
    const Bits x = load_codes<4>(from, 0);
    const Bits y = load_codes<4>(from, 1);
    return {as_floats(shift_left<16>(x)), as_floats(And(x, bits(kUpper))),
            as_floats(shift_left<16>(y)), as_floats(And(y, bits(kUpper)))};
  }

  // A value in range cannot carry into its sign, so it rounds as its magnitude does.
  static MPX_LANE Bits pair(Floats even, Floats odd) {
    using Bf16 = Magnitudes<DType::bf16>;
    return Or(Bf16::encode(as_bits(even)), shift_left<16>(Bf16::encode(as_bits(odd))));
  }

  static MPX_LANE void store(const Block& x, std::byte* to) {
    store_codes<4>(pair(x.a, x.b), to, 0);
    store_codes<4>(pair(x.c, x.d), to, 1);
  }
};

#endif

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
