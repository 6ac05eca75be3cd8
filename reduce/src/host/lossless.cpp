#include "reduce/lossless.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "host/lossless.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using ByteTag = hn::CappedTag<std::uint8_t, 64>;
using WordTag = hn::CappedTag<std::uint32_t, 16>;
using Bytes = hn::Vec<ByteTag>;
using Words = hn::Vec<WordTag>;

constexpr std::size_t kByteLanes = hn::MaxLanes(ByteTag());
constexpr std::size_t kWordLanes = hn::MaxLanes(WordTag());
constexpr std::size_t kPlane = kPackedBlock / 4;
constexpr std::size_t kPlaneWords = kPlane / 4;
constexpr std::size_t kRow = kPlane / 8;
constexpr std::size_t kRun = 64;  // The bytes whose bits are one 64-bit part of a row.
// Escapes are copied so many at a time, since a branch on their number is often mispredicted.
constexpr std::size_t kBurst = 8;
constexpr unsigned kWidest = 5;
constexpr std::uint8_t kRaw = 8;
constexpr std::uint8_t kMirrored = 0x80;

struct alignas(64) Planes {
  std::uint8_t* operator[](std::size_t plane) {
    return reinterpret_cast<std::uint8_t*>(&words[plane * kPlaneWords]);
  }
  std::array<std::uint32_t, 4 * kPlaneWords + 1> words = {};  // A burst may touch one more byte.
};

HWY_INLINE Bytes bytes(unsigned value) {
  return hn::Set(ByteTag(), static_cast<std::uint8_t>(value));
}
HWY_INLINE Words words(std::uint32_t value) { return hn::Set(WordTag(), value); }

HWY_INLINE Words load_words(const std::uint8_t* from) {
  return hn::LoadU(WordTag(), reinterpret_cast<const std::uint32_t*>(from));
}
HWY_INLINE void store_words(Words value, std::uint8_t* to) {
  hn::StoreU(value, WordTag(), reinterpret_cast<std::uint32_t*>(to));
}

// The bits of `mask` come from x << kLeft, and the others from x >> kRight.
template <int kLeft, int kRight>
HWY_INLINE Words rotated(Words x, std::uint32_t mask) {
  return Or(And(words(mask), hn::ShiftLeft<kLeft>(x)),
            AndNot(words(mask), hn::ShiftRight<kRight>(x)));
}
HWY_INLINE Words sign_last(Words halves) { return rotated<1, 15>(halves, 0xFFFEFFFE); }
HWY_INLINE Words sign_first(Words halves) { return rotated<15, 1>(halves, 0x80008000); }
// Reverses and inverts the bits of each byte, which a second time undoes.
HWY_INLINE Words mirror(Words x) {
  return Not(rotated<1, 1>(rotated<2, 2>(rotated<4, 4>(x, 0xF0F0F0F0), 0xCCCCCCCC), 0xAAAAAAAA));
}

// Of fields of kBits, `low` gets the even ones of both, and `high` the odd ones. Likewise undone.
template <int kBits>
HWY_INLINE void transpose(Words& low, Words& high) {
  const Words traded =
      And(Xor(hn::ShiftRight<kBits>(low), high), words(kBits == 16 ? 0xFFFF : 0xFF00FF));
  high = Xor(high, traded);
  low = Xor(low, hn::ShiftLeft<kBits>(traded));
}

void split(const std::uint8_t* block, bool mirrored, Planes& planes) {
  for (std::size_t at = 0; at < kPlane; at += 4 * kWordLanes) {
    Words a = load_words(block + at);
    Words b = load_words(block + kPlane + at);
    Words c = load_words(block + 2 * kPlane + at);
    Words d = load_words(block + 3 * kPlane + at);
    transpose<16>(a, c);
    transpose<16>(b, d);
    a = mirrored ? mirror(a) : sign_last(a);
    b = mirrored ? mirror(b) : sign_last(b);
    c = sign_last(c);
    d = sign_last(d);
    transpose<8>(a, b);
    transpose<8>(c, d);
    store_words(a, planes[0] + at);
    store_words(b, planes[1] + at);
    store_words(c, planes[2] + at);
    store_words(d, planes[3] + at);
  }
}

void join(const std::array<const std::uint8_t*, 4>& planes, bool mirrored, std::uint8_t* block) {
  for (std::size_t at = 0; at < kPlane; at += 4 * kWordLanes) {
    Words a = load_words(planes[0] + at);
    Words b = load_words(planes[1] + at);
    Words c = load_words(planes[2] + at);
    Words d = load_words(planes[3] + at);
    transpose<8>(a, b);
    transpose<8>(c, d);
    a = mirrored ? mirror(a) : sign_first(a);
    b = mirrored ? mirror(b) : sign_first(b);
    c = sign_first(c);
    d = sign_first(d);
    transpose<16>(a, c);
    transpose<16>(b, d);
    store_words(a, block + at);
    store_words(b, block + kPlane + at);
    store_words(c, block + 2 * kPlane + at);
    store_words(d, block + 3 * kPlane + at);
  }
}

// It judges by the block's first quarter.
bool ends_in_zeros(const std::uint8_t* block) {
  std::size_t zeros = 0;
  for (std::size_t at = 0; at < kPlane; at += 4 * kWordLanes)
    zeros += hn::CountTrue(WordTag(), Eq(And(load_words(block + at), words(0xFF)), words(0)));
  return 2 * zeros > kPlaneWords;
}

HWY_INLINE unsigned largest_in_run(const std::uint8_t* plane) {
  Words top = words(0);
  for (std::size_t at = 0; at < kRun; at += 4 * kWordLanes) {
    const Words x = load_words(plane + at);
    const Words pairs = Max(x, hn::ShiftLeft<16>(x));
    const Words others = Max(hn::ShiftLeft<8>(x), hn::ShiftLeft<24>(x));
    top = Max(top, Max(pairs, others));
  }
  return GetLane(hn::MaxOfLanes(WordTag(), top)) >> 24;
}

constexpr unsigned escape_of(unsigned width) { return (1U << width) - 1; }

HWY_INLINE std::uint64_t bits_of(hn::Mask<ByteTag> mask) {
  std::uint64_t bits = 0;
  hn::StoreMaskBits(ByteTag(), mask, reinterpret_cast<std::uint8_t*>(&bits));
  return bits;
}

// Calls visit(place) for each bit that is set, and then with 64 until the burst is full.
template <class Visit>
HWY_INLINE void in_bursts(std::uint64_t bits, const Visit& visit) {
  do {
    // This counts the trailing zeros, for which a compiler would branch.
    for (std::size_t i = 0; i < kBurst; ++i, bits &= bits - 1)
      visit(hwy::PopCount(~bits & (bits - 1)));
  } while (bits != 0);
}

struct Coding {
  unsigned top;
  unsigned width;
};

// What would take the fewest bytes if the whole plane were like its first run.
HWY_INLINE Coding choose(const std::uint8_t* plane) {
  const unsigned top = largest_in_run(plane);
  // A size with the width in its low bits, so that choosing takes no branch.
  std::size_t best = (kRun - 4) << 4 | kRaw;
  for (unsigned width = 1; width <= kWidest; ++width) {
    const Bytes escape = bytes(escape_of(width));
    std::size_t size = width * kRun / 8;
    for (std::size_t at = 0; at < kRun; at += kByteLanes) {
      const Bytes distance = Sub(bytes(top), hn::Load(ByteTag(), plane + at));
      size += hn::CountTrue(ByteTag(), Eq(Min(distance, escape), escape));
    }
    best = std::min(best, size << 4 | width);
  }
  return {top, static_cast<unsigned>(best & 15)};
}

// Returns the end, or null if the plane is shorter raw.
template <unsigned kWidth>
HWY_INLINE std::uint8_t* write_coded(const std::uint8_t* plane, unsigned top, std::uint8_t* to) {
  std::array<std::uint64_t, kPlane / kRun> escaped = {};
  std::size_t escapes = 0;
  for (std::size_t run = 0; run < escaped.size(); ++run) {
    std::array<std::uint64_t, kWidth> rows = {};
    for (std::size_t at = 0; at < kRun; at += kByteLanes) {
      const Bytes distance = Sub(bytes(top), hn::Load(ByteTag(), plane + run * kRun + at));
      const Bytes code = Min(distance, bytes(escape_of(kWidth)));
      for (unsigned row = 0; row < kWidth; ++row)
        rows[row] |= bits_of(TestBit(code, bytes(1U << row))) << at;
    }
    escaped[run] = ~std::uint64_t{0};
    for (unsigned row = 0; row < kWidth; ++row) {
      std::memcpy(to + 2 + row * kRow + run * 8, &rows[row], 8);
      escaped[run] &= rows[row];
    }
    escapes += hwy::PopCount(escaped[run]);
  }
  if (kWidth * kRow + escapes + kBurst >= kPlane) return nullptr;
  const bool constant = kWidth == 1 && escapes == 0;
  to[0] = constant ? 0 : kWidth;
  to[1] = static_cast<std::uint8_t>(top);
  if (constant) return to + 2;
  std::uint8_t* end = to + 2 + kWidth * kRow;
  for (const std::uint64_t bits : escaped) {
    std::uint8_t* next = std::exchange(end, end + hwy::PopCount(bits));
    in_bursts(bits, [&](std::size_t place) { *next++ = plane[place]; });
    plane += kRun;
  }
  return end;
}

HWY_INLINE std::uint8_t* write_plane(const std::uint8_t* plane, Coding coding, std::uint8_t* to) {
  std::uint8_t* end = nullptr;
  switch (coding.width) {
    case 1: end = write_coded<1>(plane, coding.top, to); break;
    case 2: end = write_coded<2>(plane, coding.top, to); break;
    case 3: end = write_coded<3>(plane, coding.top, to); break;
    case 4: end = write_coded<4>(plane, coding.top, to); break;
    case kWidest: end = write_coded<kWidest>(plane, coding.top, to); break;
    default: break;
  }
  if (end != nullptr) return end;
  *to++ = kRaw;
  for (std::size_t at = 0; at < kPlane; at += kByteLanes)
    hn::StoreU(hn::Load(ByteTag(), plane + at), ByteTag(), to + at);
  return to + kPlane;
}

// Decodes what follows a plane's width. Returns the end of that, or null.
template <unsigned kWidth>
HWY_INLINE const std::uint8_t* read_coded(const std::uint8_t* from, const std::uint8_t* limit,
                                          std::uint8_t* plane) {
  const auto available = static_cast<std::size_t>(limit - from);
  std::size_t used = 1 + kWidth * kRow;
  if (available < used) return nullptr;
  const Bytes top = bytes(from[0]);
  for (std::size_t run = 0; run < kPlane; run += kRun) {
    std::uint64_t escaped = ~std::uint64_t{0};
    std::array<std::uint64_t, kWidest> rows = {};
    for (unsigned row = 0; row != kWidth; ++row) {
      std::memcpy(&rows[row], from + 1 + row * kRow + run / 8, 8);
      escaped &= rows[row];
    }
    for (std::size_t at = 0; at < kRun; at += kByteLanes) {
      Bytes value = top;
      for (unsigned row = 0; row != kWidth; ++row) {
        const std::uint64_t bits = rows[row] >> at;
        const auto set = hn::LoadMaskBits(ByteTag(), reinterpret_cast<const std::uint8_t*>(&bits));
        value = IfThenElse(set, Sub(value, bytes(1U << row)), value);
      }
      hn::Store(value, ByteTag(), plane + run + at);
    }
    if (kWidth == 0) continue;
    std::size_t next = std::exchange(used, used + hwy::PopCount(escaped));
    const auto patch = [&](std::size_t place) { plane[run + place] = from[next++]; };
    if (HWY_LIKELY(used + kBurst <= available)) {
      in_bursts(escaped, patch);
    } else if (used <= available) {
      for (; escaped != 0; escaped &= escaped - 1)
        patch(hwy::Num0BitsBelowLS1Bit_Nonzero64(escaped));
    } else {
      return nullptr;
    }
  }
  return from + used;
}

HWY_INLINE const std::uint8_t* read_plane(unsigned width, const std::uint8_t* from,
                                          const std::uint8_t* limit, std::uint8_t* plane) {
  switch (width) {
    case 0: return read_coded<0>(from, limit, plane);
    case 1: return read_coded<1>(from, limit, plane);
    case 2: return read_coded<2>(from, limit, plane);
    case 3: return read_coded<3>(from, limit, plane);
    case 4: return read_coded<4>(from, limit, plane);
    case kWidest: return read_coded<kWidest>(from, limit, plane);
    case kRaw: return static_cast<std::size_t>(limit - from) >= kPlane ? from + kPlane : nullptr;
    default: return nullptr;
  }
}

}  // namespace

std::uint8_t* pack_blocks(const std::uint8_t* raw, std::size_t blocks, std::uint8_t* to) {
  Planes planes;
  for (; blocks != 0; --blocks, raw += kPackedBlock) {
    const bool mirrored = ends_in_zeros(raw);
    split(raw, mirrored, planes);
    std::uint8_t& first = *to;
    const std::array codings = {choose(planes[0]), choose(planes[1]), choose(planes[2]),
                                choose(planes[3])};
    for (std::size_t plane = 0; plane < 4; ++plane)
      to = write_plane(planes[plane], codings[plane], to);
    if (mirrored) first |= kMirrored;
  }
  return to;
}

// Returns the end of what it has read, or null.
const std::uint8_t* unpack_blocks(const std::uint8_t* from, const std::uint8_t* limit,
                                  std::size_t blocks, std::uint8_t* raw) {
  Planes decoded;
  for (; blocks != 0; --blocks, raw += kPackedBlock) {
    std::array<const std::uint8_t*, 4> planes = {};
    bool mirrored = false;
    for (std::size_t plane = 0; plane < 4; ++plane) {
      if (from == limit) return nullptr;
      unsigned width = *from++;
      if (plane == 0) {
        mirrored = (width & kMirrored) != 0;
        width &= ~unsigned{kMirrored};
      }
      planes[plane] = width == kRaw ? from : decoded[plane];
      from = read_plane(width, from, limit, decoded[plane]);
      if (from == nullptr) return nullptr;
    }
    join(planes, mirrored, raw);
  }
  return from;
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mpx::detail {

HWY_EXPORT(pack_blocks);
HWY_EXPORT(unpack_blocks);

std::size_t pack_losslessly(std::span<const std::byte> raw, std::byte* packed) {
  auto* const end = reinterpret_cast<std::byte*>(HWY_DYNAMIC_DISPATCH(pack_blocks)(
      reinterpret_cast<const std::uint8_t*>(raw.data()), raw.size() / kPackedBlock,
      reinterpret_cast<std::uint8_t*>(packed)));
  return std::ranges::copy(raw.last(raw.size() % kPackedBlock), end).out - packed;
}

bool unpack_losslessly(std::span<const std::byte> packed, std::span<std::byte> raw) {
  const std::size_t rest = raw.size() % kPackedBlock;
  if (packed.size() < rest) return false;
  const auto* const from = reinterpret_cast<const std::uint8_t*>(packed.data());
  const std::uint8_t* const limit = from + (packed.size() - rest);
  std::ranges::copy(packed.last(rest), raw.last(rest).begin());
  if (from == limit) return raw.size() == rest;
  return HWY_DYNAMIC_DISPATCH(unpack_blocks)(from, limit, raw.size() / kPackedBlock,
                                             reinterpret_cast<std::uint8_t*>(raw.data())) == limit;
}

}  // namespace mpx::detail
#endif
