// The loops of one AdamW step on a tile, for one Highway target.
//
// One long loop would be slower: its chain of dependent operations is longer than the processor
// looks ahead. So there are short ones, with the unrounded moments between them in the first-level
// cache. They advance the moments, encode each, and move the weights.

#if defined(MPX_OPTIM_UPDATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_OPTIM_UPDATE_INL_H
#undef MPX_OPTIM_UPDATE_INL_H
#else
#define MPX_OPTIM_UPDATE_INL_H
#endif

#include <array>
#include <cstring>
#include <type_traits>

#include "kernels/adamw-inl.h"
#include "kernels/stochastic-inl.h"
#include "state/shard.hpp"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// Each loop prefetches an equal share of the next tile, so that memory is busy all the time. This
// is called for each quad, and covers part `kPart` of `kParts` of that tile of an array. It fetches
// into L2, which allows more outstanding misses than L1.
template <std::size_t kWidth, std::size_t kPart = 0, std::size_t kParts = 1>
MPX_LANE void prefetch(const void* array, std::size_t element) {
  const std::size_t start = (kUsualTile + (kPart * kUsualTile + element) / kParts) * kWidth;
  for (std::size_t at = 0; at < kQuad * kWidth / kParts; at += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(array) + start + at, 0, /*locality=*/2);
  }
}

template <std::size_t kWidth>
MPX_LANE Codes quad_of_codes(const std::byte* array, std::size_t element) {
  const std::byte* const from = array + element * kWidth;
  return {load_codes<kWidth>(from, 0), load_codes<kWidth>(from, 1), load_codes<kWidth>(from, 2),
          load_codes<kWidth>(from, 3)};
}

// The noise of one quad after another.
class NoiseDraws {
 public:
  MPX_LANE explicit NoiseDraws(Noise noise)
      : stride_(wrapped(kLanes * noise.stride)),
        next_(Add(wrapped(noise.start), Mul(lane_numbers(), wrapped(noise.stride)))) {}

  MPX_LANE Codes quad() { return {draw(), draw(), draw(), draw()}; }

 private:
  static MPX_LANE Bits wrapped(std::size_t value) { return bits(static_cast<std::int32_t>(value)); }
  MPX_LANE Bits draw() {
    const Bits drawn = next_;
    next_ = Add(next_, stride_);
    return drawn;
  }

  Bits stride_;
  Bits next_;
};

// A moment between its decoding and its encoding.
struct Unrounded {
  // This many vectors lie in one block, and give one vector of `sizes`.
  static constexpr std::size_t kMerged = kQuad > kMxBlock ? 2 : 4;

  template <DType T, bool kSigned>
  MPX_LANE void put(const Quad& x, std::size_t element) {
    store_quad(x, &values[element]);
    if constexpr (is_scaled(T)) {
      const auto size = [](Floats value)
                            HWY_ATTR { return kSigned ? as_floats(magnitude(value)) : value; };
      const Floats low = larger(size(x.a), size(x.b));
      const Floats high = larger(size(x.c), size(x.d));
      hn::Store(kMerged == 4 ? larger(low, high) : low, FloatTag(), &sizes[element / kMerged]);
      if constexpr (kMerged == 2) hn::Store(high, FloatTag(), &sizes[element / kMerged + kLanes]);
    }
  }

  HWY_ALIGN std::array<float, kLargestBlock> values;
  // The slack keeps the arrays from lying a multiple of 4 KiB apart, which slows later loads.
  HWY_ALIGN std::array<float, kLargestBlock / kMerged + 80> sizes;
};

struct Workspace {
  std::array<Unrounded, 3> moments;
  HWY_ALIGN std::array<float, kLargestBlock> roots;  // Of the second moment, or of its maximum.
};

// A stored moment times its beta, which a format with scales has in its factors.
template <DType T, bool kFolded>
MPX_LANE Quad decayed(const std::byte* codes, const TileFactors& factors, float beta,
                      std::size_t element) {
  prefetch<width(T)>(codes, element);
  const Quad x = FiniteLoader<T>::load(codes + element * width(T));
  if constexpr (is_scaled(T)) {
    return factors.map<T, kFolded>(
        element, [](const Factors& f, Floats code) HWY_ATTR { return f.product(code); }, x);
  } else {
    return x * floats(beta);
  }
}

// Calls loop(std::bool_constant) to say whether the factors are folded.
template <DType T, class Loop>
MPX_LANE void with_folding(bool foldable, const Loop& loop) {
  if constexpr (is_scaled(T)) {
    if (HWY_UNLIKELY(!foldable)) return loop(std::false_type());
  }
  loop(std::true_type());
}

template <DType M, DType V, bool kAmsgrad>
HWY_NOINLINE void advance_moments(const Holding& tile, const Coefficients c, Workspace& work) {
  const std::size_t count = tile.count;
  const std::size_t block_size = tile.moments[kFirst].format.block_size;
  TileFactors first(block_size);
  TileFactors second(block_size);
  TileFactors maximum(block_size);
  if constexpr (is_scaled(M)) read_scales<M>(tile.moments[kFirst], count, c.beta1, first);
  if constexpr (is_scaled(V)) read_scales<V>(tile.moments[kSecond], count, c.beta2, second);
  if constexpr (is_scaled(V) && kAmsgrad) read_scales<V>(tile.moments[kMaximum], count, 1, maximum);

  const float* const gradient = static_cast<const float*>(tile.gradient);
  const std::array<const std::byte*, 3> codes = {
      tile.moments[kFirst].codes, tile.moments[kSecond].codes, tile.moments[kMaximum].codes};
  const auto first_of = [&](Floats old, Floats g) HWY_ATTR { return next_first(c, old, g); };
  const auto second_of = [&](Floats old, Floats g) HWY_ATTR { return next_second(c, old, g); };
  with_folding<M>(
      first.foldable() && second.foldable() && maximum.foldable(), [&](auto folded) HWY_ATTR
      __attribute__((always_inline)) {
        for (std::size_t i = 0; i < count; i += kQuad) {
          prefetch<sizeof(float), 0, 2>(gradient, i);
          work.moments[kFirst].put<M, true>(
              each(first_of, decayed<M, folded>(codes[kFirst], first, c.beta1, i),
                   load_quad(gradient + i)),
              i);
        }
        for (std::size_t i = 0; i < count; i += kQuad) {
          prefetch<sizeof(float), 1, 2>(gradient, i);
          const Quad g = load_quad(gradient + i);
          const Quad v = each(second_of, decayed<V, folded>(codes[kSecond], second, c.beta2, i), g);
          work.moments[kSecond].put<V, false>(v, i);
          if constexpr (kAmsgrad) {
            work.moments[kMaximum].put<V, false>(
                each(MPX_INLINE(larger), decayed<V, folded>(codes[kMaximum], maximum, 1, i), v), i);
          }
        }
      });
}

// False if the trainer has changed one of the weights, and seldom otherwise.
template <DType W>
MPX_LANE bool surely_unchanged(const Quad& master, const std::byte* weights) {
  if constexpr (W == DType::bf16) {
    const auto distance = [&](Floats x, std::size_t index) HWY_ATTR {
      return Abs(Sub(as_bits(x), shift_left<16>(load_codes<2>(weights, index))));
    };
    const Bits all = Or(Or(distance(master.a, 0), distance(master.b, 1)),
                        Or(distance(master.c, 2), distance(master.d, 3)));
    return !any(Gt(shift_right<15>(all), bits(0)));
  } else {
    HWY_ALIGN std::array<std::byte, kQuad * width(W)> rounded;
    return Storer<W>::store(master, rounded.data(), nullptr) &&
           std::memcmp(rounded.data(), weights, rounded.size()) == 0;
  }
}

template <DType W>
MPX_LANE void refresh_quad(float* master, const std::byte* weights) {
  if (HWY_LIKELY(surely_unchanged<W>(load_quad(master), weights))) return;
  for (std::size_t i = 0; i < kQuad; i += kLanes) {
    const Floats old = hn::LoadU(FloatTag(), master + i);
    hn::StoreU(current_master<W>(old, load_codes<width(W)>(weights, i / kLanes)), FloatTag(),
               master + i);
  }
}

template <DType W>
HWY_NOINLINE void move_weights(const Holding& tile, const Coefficients c, const Workspace& work) {
  const std::size_t count = tile.count;
  float* const master = as<float>(tile.master);
  auto* const weights = static_cast<std::byte*>(tile.weights.data);
  for (std::size_t i = 0; i < count; i += kQuad) {
    std::byte* const narrow = weights + i * width(W);
    if constexpr (W != DType::fp32) {
      prefetch<width(W)>(weights, i);
      refresh_quad<W>(master + i, narrow);
    }
    const Quad w = each([&](Floats old, Floats m, Floats root)
                            HWY_ATTR { return next_weight(c, old, m, root); },
                        load_quad(master + i), load_quad(&work.moments[kFirst].values[i]),
                        load_quad(&work.roots[i]));
    store_quad(w, master + i);
    if constexpr (W == DType::bf16) {
      // With fp32's exponent, an overflow rounds to inf by itself, and a NaN stays one.
      store_codes<2>(each(MPX_INLINE(encode_in_range<W>), w), narrow);
    } else if constexpr (W != DType::fp32) {
      if (HWY_LIKELY(Storer<W>::store(w, narrow, nullptr))) continue;
      Mask ignored = no_lanes();
      store_codes<width(W)>({encode<W>(w.a, ignored), encode<W>(w.b, ignored),
                             encode<W>(w.c, ignored), encode<W>(w.d, ignored)},
                            narrow);
    }
  }
}

inline HWY_NOINLINE void move_split_weights(const Holding& tile, const Coefficients c,
                                            const Workspace& work) {
  const std::size_t count = tile.count;
  std::byte* const remainders = tile.master;
  auto* const weights = static_cast<std::byte*>(tile.weights.data);
  for (std::size_t i = 0; i < count; i += kQuad) {
    prefetch<2>(weights, i);
    const Quad old = each(MPX_INLINE(joined_master), quad_of_codes<2>(weights, i),
                          quad_of_codes<2>(remainders, i));
    const Quad w =
        each([&](Floats x, Floats m, Floats root) HWY_ATTR { return next_weight(c, x, m, root); },
             old, load_quad(&work.moments[kFirst].values[i]), load_quad(&work.roots[i]));
    const Codes codes = each(MPX_INLINE(encode_in_range<DType::bf16>), w);
    store_codes<2>(codes, weights + 2 * i);
    store_codes<2>(each(MPX_INLINE(remainder_of), w, codes), remainders + 2 * i);
  }
}

MPX_LANE void move_any_weights(const Holding& tile, const Coefficients& c, const Workspace& work) {
  if (tile.has_remainder) return move_split_weights(tile, c, work);
  if (tile.weights.dtype == DType::fp32) move_weights<DType::fp32>(tile, c, work);
  if (tile.weights.dtype == DType::bf16) move_weights<DType::bf16>(tile, c, work);
  if (tile.weights.dtype == DType::fp16) move_weights<DType::fp16>(tile, c, work);
}

// `beside(element)` runs for each quad too.
template <DType T, bool kSigned, class Beside>
MPX_LANE void encode_moment(const Unrounded& moment, std::size_t count, const Quantized& to,
                            Noise noise, float headroom, const Beside& beside) {
  std::byte* const codes = to.codes;
  TileFactors factors(to.format.block_size);
  if constexpr (is_scaled(T))
    write_scales(moment.sizes.data(), to.format.block_size / Unrounded::kMerged, count, to, factors,
                 headroom);
  [[maybe_unused]] NoiseDraws draws(noise);
  with_folding<T>(
      factors.foldable(), [&]([[maybe_unused]] auto folded) HWY_ATTR
      __attribute__((always_inline)) {
        for (std::size_t i = 0; i < count; i += kQuad) {
          const Quad x = load_quad(&moment.values[i]);
          beside(i);
          if constexpr (T == DType::fp32) {
            store_quad(x, as<float>(codes) + i);
          } else {
            StochasticStorer<T, kSigned>::template store<folded>(x, draws.quad(), factors, i,
                                                                 codes + i * width(T));
          }
        }
      });
}

// The first and the second moment each take half of the square roots of moment `rooted` as they are
// encoded, when the divider has nothing else to do.
template <DType T, std::size_t kMoment>
HWY_NOINLINE void encode_and_root(const Holding& tile, const Coefficients& c, std::size_t rooted,
                                  Workspace& work) {
  const std::byte* const master = tile.master;
  const float* const squares = work.moments[rooted].values.data();
  encode_moment<T, kMoment == kFirst>(
      work.moments[kMoment], tile.count, tile.moments[kMoment],
      kMoment == kFirst ? c.first_noise : c.second_noise, c.headroom, [&](std::size_t i) HWY_ATTR {
        if constexpr (kMoment != kMaximum) {
          prefetch<sizeof(float), kMoment, 2>(master, i);
          for (const std::size_t vector : {2 * kMoment, 2 * kMoment + 1}) {
            const std::size_t at = i + vector * kLanes;
            hn::Store(Sqrt(hn::Load(FloatTag(), squares + at)), FloatTag(), &work.roots[at]);
          }
        }
      });
}

template <DType M, DType V, bool kAmsgrad>
void update_tile(const Holding& tile, const Coefficients& c) {
  Workspace work;
  advance_moments<M, V, kAmsgrad>(tile, c, work);
  constexpr std::size_t kRooted = kAmsgrad ? kMaximum : kSecond;
  encode_and_root<M, kFirst>(tile, c, kRooted, work);
  encode_and_root<V, kSecond>(tile, c, kRooted, work);
  if constexpr (kAmsgrad) encode_and_root<V, kMaximum>(tile, c, kRooted, work);
  move_any_weights(tile, c, work);
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
