// x86's way to narrow a quad to bytes, for AVX2 and AVX-512. Its packs work within each 128 bits,
// so the codes wait in that order, and one permutation at the end puts them right.

#if defined(MPX_REDUCE_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_PACKING_INL_H
#undef MPX_REDUCE_PACKING_INL_H
#else
#define MPX_REDUCE_PACKING_INL_H
#endif

#include <array>
#include <cstdint>

#include "reduce/host/lanes-inl.h"

// MPX_X86(name) is that intrinsic at the target's width, on targets that have this file.
#undef MPX_X86
#if HWY_TARGET == HWY_AVX2
#define MPX_X86(name) _mm256_##name
#elif HWY_ARCH_X86 && HWY_TARGET < HWY_AVX2
#define MPX_X86(name) _mm512_##name
#endif

#ifdef MPX_X86
HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE::packing {

using WordTag = hn::Repartition<std::uint16_t, BitsTag>;
using ByteTag = hn::Repartition<std::uint8_t, BitsTag>;
using Words = hn::Vec<WordTag>;
using Bytes = hn::Vec<ByteTag>;

MPX_LANE Words words(int value) { return hn::Set(WordTag(), static_cast<std::uint16_t>(value)); }
MPX_LANE Bytes bytes(int value) { return hn::Set(ByteTag(), static_cast<std::uint8_t>(value)); }

// These saturate. The signed ones so keep a number's sign, and whether it is zero.
MPX_LANE Words pack(Bits low, Bits high) { return {MPX_X86(packus_epi32)(low.raw, high.raw)}; }
MPX_LANE Bytes pack(Words low, Words high) { return {MPX_X86(packus_epi16)(low.raw, high.raw)}; }
MPX_LANE Words pack_signed(Floats low, Floats high) {
  return {MPX_X86(packs_epi32)(as_bits(low).raw, as_bits(high).raw)};
}
MPX_LANE Bytes pack_signed(Words low, Words high) {
  return {MPX_X86(packs_epi16)(low.raw, high.raw)};
}

MPX_LANE Bytes with_signs(Bytes sizes, Bytes signs) { return hn::OrAnd(sizes, signs, bytes(0x80)); }

// `limit` is under 128.
MPX_LANE bool any_above(Bytes sizes, int limit) {
#if HWY_TARGET == HWY_AVX2
  return _mm256_movemask_epi8(hn::SaturatedAdd(sizes, bytes(0x7F - limit)).raw) != 0;
#else
  return !hn::AllFalse(ByteTag(), Gt(sizes, bytes(limit)));
#endif
}

// For what `kSources` vectors have been packed into: two by one pack, or four by two.
template <std::size_t kSources, class Vector>
MPX_LANE Vector in_order(Vector packed) {
  HWY_ALIGN static constexpr auto kPlaces = [] {
    constexpr std::size_t kEach = kLanes / kSources;  // The lanes of one source,
    constexpr std::size_t kRun = 4 / kSources;        // of which so many lie together.
    std::array<std::int32_t, kLanes> places{};
    for (std::size_t i = 0; i < kLanes; ++i)
      places[i] = static_cast<std::int32_t>(i % kEach / kRun * 4 + i / kEach * kRun + i % kRun);
    return places;
  }();
  const auto places = hn::SetTableIndices(BitsTag(), kPlaces.data());
  return {hn::TableLookupLanes(Bits{packed.raw}, places).raw};
}

template <class Vector>
MPX_LANE void store(Vector codes, std::byte* to) {
  hn::StoreU(Bytes{codes.raw}, ByteTag(), reinterpret_cast<std::uint8_t*>(to));
}

}  // namespace mpx::detail::HWY_NAMESPACE::packing
HWY_AFTER_NAMESPACE();
#endif

#endif
