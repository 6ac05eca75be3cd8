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

#include "reduce/host/padded.hpp"
#include "reduce/host/tuned-inl.h"
#include "reduce/scaling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

inline constexpr std::size_t kTileBlocks = 32;
inline constexpr std::size_t kUsualTile = kTileBlocks * kMxBlock;

// A tile is a multiple of this, and has at most tile_size() elements.
inline std::size_t tile_unit(std::size_t block_size) { return std::max(block_size, kQuad); }
inline std::size_t tile_size(std::size_t block_size) { return std::max(block_size, kUsualTile); }

// The factors of a tile's blocks.
class TileFactors {
 public:
  MPX_LANE explicit TileFactors(std::size_t block_size) : shift_(std::countr_zero(block_size)) {}

  [[nodiscard]] MPX_LANE std::size_t blocks(std::size_t count) const { return count >> shift_; }

  // Whether each block's two factors make one with the same effect, as all do that are not near an
  // end of fp32's range.
  [[nodiscard]] MPX_LANE bool foldable() const { return foldable_; }

  MPX_LANE void set(std::size_t first_block, const Factors& factors) {
    const Floats both = Mul(factors.first, factors.second);
    const auto is = [](Floats factor, float value)
                        HWY_ATTR { return Eq(as_bits(factor), as_bits(floats(value))); };
    const Mask simple = Or(Or(is(factors.first, 1), is(factors.second, 1)),
                           Or(is(factors.first, 0), is(factors.second, 0)));
    foldable_ = foldable_ && hn::AllTrue(BitsTag(), simple);
    hn::Store(both, FloatTag(), &both_[first_block]);
    hn::Store(factors.first, FloatTag(), &first_[first_block]);
    hn::Store(factors.second, FloatTag(), &second_[first_block]);
    hn::Store(factors.limit, BitsTag(), &limit_[first_block]);
  }

  // Calls apply(factors, vector...) for each vector of the quads at `element`.
  template <DType T, bool kFolded, class Apply, class... Quads>
  [[nodiscard]] MPX_LANE auto map(std::size_t element, const Apply& apply,
                                  const Quads&... x) const {
    // Only the widest quads span two blocks.
    const std::size_t low = blocks(element);
    const std::size_t high = kQuad > kMxBlock ? blocks(element + kMxBlock) : low;
    return Four<decltype(apply(of<T, kFolded>(low), x.a...))>{
        apply(of<T, kFolded>(low), x.a...), apply(of<T, kFolded>(low), x.b...),
        apply(of<T, kFolded>(high), x.c...), apply(of<T, kFolded>(high), x.d...)};
  }

 private:
  // A format without scales has the factor 1, and its own range.
  template <DType T, bool kFolded>
  [[nodiscard]] MPX_LANE Factors of(std::size_t block) const {
    if constexpr (!is_scaled(T)) {
      return {floats(1), floats(1), bits(Magnitudes<T>::kLargest)};
    } else if constexpr (kFolded) {
      return {floats(both_[block]), floats(1), bits(limit_[block])};
    } else {
      return {floats(first_[block]), floats(second_[block]), bits(limit_[block])};
    }
  }

  HWY_ALIGN std::array<float, kTileBlocks> both_;
  HWY_ALIGN std::array<float, kTileBlocks> first_;
  HWY_ALIGN std::array<float, kTileBlocks> second_;
  HWY_ALIGN std::array<std::int32_t, kTileBlocks> limit_;
  std::size_t shift_;
  bool foldable_ = true;
};

template <>
struct Loader<kInt8> {
  static constexpr float kUnit = 1;
  static MPX_LANE Quad load(const std::byte* from) {
    return {int8_value(load_codes<1>(from, 0)), int8_value(load_codes<1>(from, 1)),
            int8_value(load_codes<1>(from, 2)), int8_value(load_codes<1>(from, 3))};
  }
};

// The factors that turn a tile's codes, as Loader gives them, into its values times `weight`.
template <DType T>
MPX_LANE void read_scales(const Quantized& from, std::size_t count, float weight, TileFactors& to) {
  const BlockFormat& format = from.format;
  const std::size_t blocks = to.blocks(count);
  HWY_ALIGN std::array<std::byte, kTileBlocks * sizeof(float)> padded;
  const std::byte* scales = from.scales;
  __builtin_prefetch(scales + kTileBlocks * sizeof(float));  // Those of a later tile.
  if (blocks % kLanes != 0) {
    padded = {};
    scales =
        static_cast<std::byte*>(std::memcpy(padded.data(), scales, blocks * scale_width(format)));
  }
  for (std::size_t block = 0; block < blocks; block += kLanes) {
    Factors factors = format.scale == BlockScale::amax
                          ? amax_decoding(load_codes<4>(scales, block / kLanes), format.target)
                          : mx_decoding(load_codes<1>(scales, block / kLanes));
    factors.first = Mul(Mul(factors.first, floats(weight)), floats(Loader<T>::kUnit));
    to.set(block, factors);
  }
}

// Stores the scales of a tile's blocks, and gives the factors that lead to their codes. A block's
// amax is that of its `per_block` numbers in `sizes`. Returns whether a scale is NaN.
MPX_LANE bool write_scales(const float* sizes, std::size_t per_block, std::size_t count,
                           const Quantized& to, TileFactors& factors, float headroom = 1) {
  const BlockFormat format = to.format;
  const std::size_t blocks = factors.blocks(count);
  HWY_ALIGN std::array<std::int32_t, kTileBlocks> amaxes;
  hn::Store(bits(0), BitsTag(), &amaxes[(blocks - 1) / kLanes * kLanes]);
  for (std::size_t block = 0; block < blocks; ++block, sizes += per_block) {
    Bits most = magnitude(hn::LoadU(FloatTag(), sizes));
    for (std::size_t i = kLanes; i < per_block; i += kLanes)
      most = Max(most, magnitude(hn::LoadU(FloatTag(), sizes + i)));
    amaxes[block] = hn::GetLane(hn::MaxOfLanes(BitsTag(), most));
  }
  Mask flagged = no_lanes();
  HWY_ALIGN std::array<std::byte, kTileBlocks * sizeof(float)> padded;
  std::byte* const scales = blocks % kLanes == 0 ? to.scales : padded.data();
  for (std::size_t block = 0; block < blocks; block += kLanes) {
    const Bits amax = hn::Load(BitsTag(), &amaxes[block]);
    flagged = Or(flagged, not_finite(as_floats(amax)));
    if (format.scale == BlockScale::amax) {
      store_codes<4>(amax_scale(amax), scales, block / kLanes);
      factors.set(block, amax_encoding(amax, format.target).times(headroom));
    } else {
      const Bits byte = mx_scale(amax, format.target, format.scale == BlockScale::mx_floor);
      store_codes<1>(byte, scales, block / kLanes);
      factors.set(block, mx_encoding(byte, format.target).times(headroom));
    }
  }
  if (scales != to.scales) std::memcpy(to.scales, scales, blocks * scale_width(format));
  return any(flagged);
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
