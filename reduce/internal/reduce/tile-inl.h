// Reading and writing a tile of a block format: a run of whole blocks and whole quads, whose fp32
// values stay in the first-level cache. The factors of all its blocks are computed together.

#if defined(MPX_REDUCE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_TILE_INL_H
#undef MPX_REDUCE_TILE_INL_H
#else
#define MPX_REDUCE_TILE_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "reduce/padded.hpp"
#include "reduce/scaling-inl.h"
#include "reduce/tuned-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

inline constexpr std::size_t kTileBlocks = 32;

// A tile is a multiple of this, and has at most tile_size() elements.
inline std::size_t tile_unit(std::size_t block_size) { return std::max(block_size, kQuad); }
inline std::size_t tile_size(std::size_t block_size) {
  return std::max(block_size, kTileBlocks * kMxBlock);
}

// The factors of a tile's blocks.
class TileFactors {
 public:
  MPX_LANE explicit TileFactors(std::size_t block_size) : shift_(std::countr_zero(block_size)) {}

  [[nodiscard]] MPX_LANE std::size_t blocks(std::size_t count) const { return count >> shift_; }

  MPX_LANE void set(std::size_t first_block, const Factors& factors) {
    hn::Store(factors.first, FloatTag(), &first_[first_block]);
    hn::Store(factors.second, FloatTag(), &second_[first_block]);
    hn::Store(factors.limit, BitsTag(), &limit_[first_block]);
  }

  // For vector `index` of the quad at `element`. Only the widest quads span two blocks.
  [[nodiscard]] MPX_LANE Factors at(std::size_t element, std::size_t index) const {
    const std::size_t block = blocks(element + index * kLanes / kMxBlock * kMxBlock);
    return {floats(first_[block]), floats(second_[block]), bits(limit_[block])};
  }

 private:
  HWY_ALIGN std::array<float, kTileBlocks> first_;
  HWY_ALIGN std::array<float, kTileBlocks> second_;
  HWY_ALIGN std::array<std::int32_t, kTileBlocks> limit_;
  int shift_;
};

template <>
struct Loader<kInt8> {
  static constexpr float kUnit = 1;
  static MPX_LANE Quad load(const std::byte* from) {
    return {int8_value(load_codes<1>(from, 0)), int8_value(load_codes<1>(from, 1)),
            int8_value(load_codes<1>(from, 2)), int8_value(load_codes<1>(from, 3))};
  }
};

// It is cheaper where `kSigned` is false, and no code is negative.
template <DType T, bool kSigned>
class TileReader {
 public:
  MPX_LANE TileReader(const Quantized& from, std::size_t count)
      : codes_(from.codes), factors_(from.format.block_size) {
    if constexpr (is_scaled(T)) {
      const std::size_t blocks = factors_.blocks(count);
      HWY_ALIGN std::array<std::byte, kTileBlocks * sizeof(float)> padded;
      const std::byte* scales = from.scales;
      if (blocks % kLanes != 0) {
        padded = {};
        scales = static_cast<std::byte*>(
            std::memcpy(padded.data(), scales, blocks * scale_width(from.format)));
      }
      for (std::size_t block = 0; block < blocks; block += kLanes) {
        Factors factors =
            from.format.scale == BlockScale::amax
                ? amax_decoding(load_codes<4>(scales, block / kLanes), from.format.target)
                : mx_decoding(load_codes<1>(scales, block / kLanes));
        factors.first = Mul(factors.first, floats(Loader<T>::kUnit));
        factors_.set(block, factors);
      }
    }
  }

  [[nodiscard]] MPX_LANE Quad load(std::size_t element) const {
    const Quad x = Loader<T>::load(codes_ + element * width(T));
    if constexpr (!is_scaled(T)) return x;
    return {value(x.a, element, 0), value(x.b, element, 1), value(x.c, element, 2),
            value(x.d, element, 3)};
  }

 private:
  [[nodiscard]] MPX_LANE Floats value(Floats code, std::size_t element, std::size_t index) const {
    const Bits size = factors_.at(element, index).apply(code);
    return kSigned ? copy_sign(size, code) : as_floats(size);
  }

  const std::byte* codes_;
  TileFactors factors_;
};

// Stores the scales of a tile's blocks, and sets their factors. Returns whether one is NaN.
MPX_LANE bool scale_tile(const float* values, std::size_t count, const Quantized& to,
                         TileFactors& factors) {
  const BlockFormat& format = to.format;
  const std::size_t blocks = factors.blocks(count);
  HWY_ALIGN std::array<std::int32_t, kTileBlocks> amaxes = {};
  for (std::size_t block = 0; block < blocks; ++block) {
    const float* const first = values + block * format.block_size;
    Bits even = bits(0);
    Bits odd = bits(0);
    for (std::size_t i = 0; i < format.block_size; i += 2 * kLanes) {
      even = Max(even, magnitude(hn::LoadU(FloatTag(), first + i)));
      odd = Max(odd, magnitude(hn::LoadU(FloatTag(), first + i + kLanes)));
    }
    amaxes[block] = hn::GetLane(hn::MaxOfLanes(BitsTag(), Max(even, odd)));
  }
  Mask flagged = no_lanes();
  HWY_ALIGN std::array<std::byte, kTileBlocks * sizeof(float)> scales;
  for (std::size_t block = 0; block < blocks; block += kLanes) {
    const Bits amax = hn::Load(BitsTag(), &amaxes[block]);
    flagged = Or(flagged, not_finite(as_floats(amax)));
    if (format.scale == BlockScale::amax) {
      store_codes<4>(amax_scale(amax), scales.data(), block / kLanes);
      factors.set(block, amax_encoding(amax, format.target));
    } else {
      const Bits byte = mx_scale(amax, format.target, format.scale == BlockScale::mx_floor);
      store_codes<1>(byte, scales.data(), block / kLanes);
      factors.set(block, mx_encoding(byte, format.target));
    }
  }
  std::memcpy(to.scales, scales.data(), blocks * scale_width(format));
  return any(flagged);
}

// `round(size, value)` is called for each vector in turn. It gives the codes of `value`, whose
// scaled magnitude is `size`. Returns whether a block's scale is NaN.
template <DType T, class Round>
MPX_LANE bool write_tile(const float* values, std::size_t count, const Quantized& to, Round round) {
  TileFactors factors(to.format.block_size);
  const bool flagged = is_scaled(T) && scale_tile(values, count, to, factors);
  std::byte* const codes = to.codes;
  for (std::size_t i = 0; i < count; i += kQuad) {
    const Quad x = load_quad(values + i);
    const auto code = [&](Floats value, std::size_t index) HWY_ATTR __attribute__((always_inline)) {
      if constexpr (is_scaled(T)) {
        return round(factors.at(i, index).apply(value), value);
      } else {
        return round(Min(magnitude(value), bits(Magnitudes<T>::kLargest)), value);
      }
    };
    store_codes<width(T)>({code(x.a, 0), code(x.b, 1), code(x.c, 2), code(x.d, 3)},
                          codes + i * width(T));
  }
  return flagged;
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
