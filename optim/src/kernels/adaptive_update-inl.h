// The loops of update-inl.h for adaptive8 state, whose first moment depends on the stored second.

#if defined(MPX_OPTIM_ADAPTIVE_UPDATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_OPTIM_ADAPTIVE_UPDATE_INL_H
#undef MPX_OPTIM_ADAPTIVE_UPDATE_INL_H
#else
#define MPX_OPTIM_ADAPTIVE_UPDATE_INL_H
#endif

#include "kernels/update-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

using ByBlock = std::array<std::int32_t, kTileBlocks>;

// Calls apply(ladder, vector...) for each vector of the quads at `element`.
template <class Apply, class... Quads>
MPX_LANE Codes on_ladders(const std::int32_t* scales, int block_shift, std::size_t element,
                          const Apply& apply, const Quads&... x) {
  const Ladder low = Ladder::of(bits(scales[element >> block_shift]));
  const Ladder high =
      kQuad > kMxBlock ? Ladder::of(bits(scales[(element + kMxBlock) >> block_shift])) : low;
  return {apply(low, x.a...), apply(low, x.b...), apply(high, x.c...), apply(high, x.d...)};
}

template <DType G>
HWY_NOINLINE void advance_adaptive(const Holding& tile, const Coefficients c, Workspace& work) {
  const std::size_t count = tile.count;
  const Quantized first = tile.moments[kFirst];
  const Quantized second = tile.moments[kSecond];
  const int block_shift = std::countr_zero(first.format.block_size);
  const auto* const gradient = static_cast<const std::byte*>(tile.gradient);
  TileFactors factors(first.format.block_size);
  read_scales<kInt8>(first, count, c.beta1, factors);
  __builtin_prefetch(second.scales + sizeof(ByBlock));

  const auto rung_of = [](const Ladder& ladder, Bits code)
                           HWY_ATTR { return ladder.rung_of(code); };
  const auto first_of = [&](Floats ratio, Bits rung, Floats g)
                            HWY_ATTR { return next_first(c, Mul(ratio, rough_root(rung)), g); };
  const auto second_of = [&](Bits rung, Floats g) HWY_ATTR {
    return next_second(c, Mul(as_floats(rung), floats(c.beta2)), g);
  };
  with_folding<kInt8>(
      factors.foldable(), [&](auto folded) HWY_ATTR __attribute__((always_inline)) {
        for (std::size_t i = 0; i < count; i += kQuad) {
          prefetch<width(G)>(gradient, i);
          prefetch<1>(second.codes, i);
          const Quad g = Loader<G>::load(gradient + i * width(G));
          const Codes rungs = on_ladders(as<std::int32_t>(second.scales), block_shift, i, rung_of,
                                         quad_of_codes<1>(second.codes, i));
          const Quad ratios = decayed<kInt8, folded>(first.codes, factors, c.beta1, i);
          store_quad(each(first_of, ratios, rungs, g), &work.moments[kFirst].values[i]);
          store_quad(each(second_of, rungs, g), &work.moments[kSecond].values[i]);
        }
      });
}

inline HWY_NOINLINE void choose_ladders(const Holding& tile, const Coefficients c,
                                        Workspace& work) {
  const std::size_t block_size = tile.moments[kSecond].format.block_size;
  const std::size_t blocks = tile.count / block_size;
  const float* values = work.moments[kSecond].values.data();
  float* root = work.roots.data();
  HWY_ALIGN ByBlock smallest = {};
  HWY_ALIGN ByBlock largest = {};
  for (std::size_t block = 0; block < blocks; ++block) {
    Bits low = bits(0);
    Bits high = bits(0);
    for (const float* end = values + block_size; values != end; values += kLanes, root += kLanes) {
      const Floats v = hn::Load(FloatTag(), values);
      low = Max(low, smallness(as_bits(v)));
      high = Max(high, as_bits(v));
      hn::Store(Sqrt(v), FloatTag(), root);
    }
    smallest[block] = hn::GetLane(hn::MaxOfLanes(BitsTag(), low));
    largest[block] = hn::GetLane(hn::MaxOfLanes(BitsTag(), high));
  }
  HWY_ALIGN ByBlock scales;
  for (std::size_t block = 0; block < blocks; block += kLanes) {
    const Bits high = second_size(as_floats(hn::Load(BitsTag(), &largest[block])));
    hn::Store(Ladder::scale_for(hn::Load(BitsTag(), &smallest[block]), high,
                                as_bits(floats(c.negligible_second()))),
              BitsTag(), &scales[block]);
  }
  std::memcpy(tile.moments[kSecond].scales, scales.data(), blocks * sizeof(std::int32_t));
}

// It leaves what is to be stored of the first moment in `ratios`.
inline HWY_NOINLINE void encode_second(const Holding& tile, Noise noise, const Workspace& work,
                                       Unrounded& ratios) {
  const std::size_t count = tile.count;
  const Quantized second = tile.moments[kSecond];
  const std::byte* const master = tile.master;
  const int block_shift = std::countr_zero(second.format.block_size);
  const std::int32_t* const scales = as<std::int32_t>(second.scales);
  const auto rounded = [](const Ladder& ladder, Floats v, Bits own)
                           HWY_ATTR { return ladder.rounded(second_size(v), own); };
  const auto code_of = [](const Ladder& ladder, Bits rung)
                           HWY_ATTR { return ladder.code_of(rung); };
  const auto ratio_of = [](Floats m, Bits rung)
                            HWY_ATTR { return Mul(m, inverse_rough_root(rung)); };
  NoiseDraws draws(noise);
  for (std::size_t i = 0; i < count; i += kQuad) {
    tile.has_remainder ? prefetch<2>(master, i) : prefetch<sizeof(float)>(master, i);
    const Codes rungs = on_ladders(scales, block_shift, i, rounded,
                                   load_quad(&work.moments[kSecond].values[i]), draws.quad());
    store_codes<1>(on_ladders(scales, block_shift, i, code_of, rungs), second.codes + i);
    ratios.put<kInt8, true>(each(ratio_of, load_quad(&work.moments[kFirst].values[i]), rungs), i);
  }
}

template <>
inline void update_tile<kInt8, kInt8, false>(const Holding& tile, const Coefficients& c) {
  Workspace work;
  Unrounded& ratios = work.moments[kMaximum];
  tile.gradient_type == DType::bf16 ? advance_adaptive<DType::bf16>(tile, c, work)
                                    : advance_adaptive<DType::fp32>(tile, c, work);
  choose_ladders(tile, c, work);
  encode_second(tile, c.second_noise, work, ratios);
  encode_moment<kInt8, true>(ratios, tile.count, tile.moments[kFirst], c.first_noise,
                             /*headroom=*/1, [](std::size_t /*element*/) {});
  move_any_weights(tile, c, work);
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
