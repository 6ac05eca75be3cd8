// The loops of the optimizer's kernels, compiled for every Highway target.
#include "update.hpp"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "update.cpp"
#include <hwy/foreach_target.h>

#include "adamw-inl.h"
#include "reduce/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

using Values = std::array<float, kLargestBlock>;

template <DType W>
MPX_LANE void round_quad(const Quad& x, std::byte* to) {
  if (HWY_LIKELY(Storer<W>::store(x, to, nullptr))) return;
  Mask ignored = no_lanes();
  store_codes<width(W)>({encode<W>(x.a, ignored), encode<W>(x.b, ignored), encode<W>(x.c, ignored),
                         encode<W>(x.d, ignored)},
                        to);
}

template <DType W>
HWY_NOINLINE void round_tile(const float* master, std::byte* weights, std::size_t count) {
  for (std::size_t i = 0; i < count; i += kQuad)
    round_quad<W>(load_quad(master + i), weights + i * width(W));
}

template <DType W>
HWY_NOINLINE void refresh_tile(float* master, const std::byte* weights, std::size_t count) {
  HWY_ALIGN std::array<std::byte, kLargestBlock * width(W)> rounded;
  round_tile<W>(master, rounded.data(), count);
  if (HWY_LIKELY(std::memcmp(rounded.data(), weights, count * width(W)) == 0)) return;
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Floats old = hn::LoadU(FloatTag(), master + i);
    hn::StoreU(current_master<W>(old, load_codes<width(W)>(weights, i / kLanes)), FloatTag(),
               master + i);
  }
}

void refresh_tile(const Holding& tile) {
  auto* const weights = static_cast<std::byte*>(tile.weights.data);
  if (tile.weights.dtype == DType::bf16)
    refresh_tile<DType::bf16>(tile.master, weights, tile.count);
  if (tile.weights.dtype == DType::fp16)
    refresh_tile<DType::fp16>(tile.master, weights, tile.count);
}

void round_tile(const Holding& tile) {
  auto* const weights = static_cast<std::byte*>(tile.weights.data);
  if (tile.weights.dtype == DType::bf16) round_tile<DType::bf16>(tile.master, weights, tile.count);
  if (tile.weights.dtype == DType::fp16) round_tile<DType::fp16>(tile.master, weights, tile.count);
}

template <DType T, bool kIsFirst>
HWY_NOINLINE void write_moment(const float* values, std::size_t count, const Quantized& to,
                               std::uint32_t start) {
  if constexpr (T != DType::fp32) {
    const auto wrapped = [](std::size_t value)
                             HWY_ATTR { return bits(static_cast<std::int32_t>(value)); };
    Bits counter = Add(wrapped(start), Mul(lane_numbers(), wrapped(kNoiseStride)));
    write_tile<T>(values, count, to, [&](Bits size, Floats moment) HWY_ATTR {
      const Bits code = moment_code<T, kIsFirst>(size, moment, counter);
      counter = Add(counter, wrapped(kLanes * kNoiseStride));
      return code;
    });
  }
}

template <DType M, DType V, bool kAmsgrad>
void update_tile(const Holding& tile, const Coefficients& coefficients,
                 const NoiseCounters& counters) {
  const Coefficients c = coefficients;
  const std::size_t count = tile.count;
  const float* const gradient = tile.gradient;
  float* const master = tile.master;
  const TileReader<M, true> first(tile.moments[kFirst], count);
  const TileReader<V, false> second(tile.moments[kSecond], count);
  const TileReader<V, false> maximum(tile.moments[kAmsgrad ? kMaximum : kSecond],
                                     kAmsgrad ? count : 0);
  HWY_ALIGN std::array<Values, kAmsgrad ? 3 : 2> unrounded;
  std::array<float*, 3> results = {};
  for (std::size_t i = 0; i < unrounded.size(); ++i) {
    results[i] = M == DType::fp32 ? as<float>(tile.moments[i].codes) : unrounded[i].data();
  }

  refresh_tile(tile);
  const auto* const weights = static_cast<const std::byte*>(tile.weights.data);
  const std::byte* const mc = tile.moments[0].codes;
  const std::byte* const vc = tile.moments[1].codes;
  for (std::size_t i = 0; i < count; i += kQuad) {
    for (std::size_t line = 0; line < kQuad; line += 16) {
      __builtin_prefetch(gradient + i + line + 1024);
      __builtin_prefetch(master + i + line + 1024);
    }
    __builtin_prefetch(weights + 2 * (i + 1024));
    __builtin_prefetch(mc + width(M) * (i + 1024));
    __builtin_prefetch(vc + width(V) * (i + 1024));
    const Quad g = load_quad(gradient + i);
    Quad w = load_quad(master + i);
    Quad m = first.load(i);
    Quad v = second.load(i);
    Quad most = kAmsgrad ? maximum.load(i) : v;
    adamw<kAmsgrad>(c, g.a, w.a, m.a, v.a, most.a);
    adamw<kAmsgrad>(c, g.b, w.b, m.b, v.b, most.b);
    adamw<kAmsgrad>(c, g.c, w.c, m.c, v.c, most.c);
    adamw<kAmsgrad>(c, g.d, w.d, m.d, v.d, most.d);
    store_quad(w, master + i);
    store_quad(m, results[kFirst] + i);
    store_quad(v, results[kSecond] + i);
    if constexpr (kAmsgrad) store_quad(most, results[kMaximum] + i);
  }
  round_tile(tile);
  write_moment<M, true>(results[kFirst], count, tile.moments[kFirst], counters[kFirst]);
  // With the same noise, the second moment does not pass its maximum in bf16.
  for (std::size_t i = kSecond; i < unrounded.size(); ++i) {
    write_moment<V, false>(results[i], count, tile.moments[i], counters[kSecond]);
  }
}

using UpdateTile = void (*)(const Holding&, const Coefficients&, const NoiseCounters&);

template <DType M, DType V>
UpdateTile loop_for(bool amsgrad) {
  return amsgrad ? update_tile < M, width(V) == 1 ? DType::bf16 : V,
         true >  : update_tile<M, V, false>;
}

UpdateTile loop_for(const Holding& part) {
  const bool amsgrad = part.moment_count > kMaximum;
  switch (part.moments[kFirst].format.dtype) {
    case DType::fp32: return loop_for<DType::fp32, DType::fp32>(amsgrad);
    case DType::bf16: return loop_for<DType::bf16, DType::bf16>(amsgrad);
    case DType::fp16: return loop_for<DType::fp16, DType::fp16>(amsgrad);
    case DType::hif8: return loop_for<DType::hif8, DType::hif8>(amsgrad);
    default: return loop_for<DType::e4m3fn, DType::e5m2>(amsgrad);
  }
}

// Runs `loop` on fewer elements than a tile's unit, through copies that are padded with zeros.
HWY_NOINLINE void update_tail(UpdateTile loop, const Holding& tail, std::size_t unit,
                              const Coefficients& coefficients, const NoiseCounters& counters) {
  const std::size_t weight_bytes = width(tail.weights.dtype);
  Padded gradient(tail.gradient, tail.count * sizeof(float), unit * sizeof(float));
  Padded master(tail.master, tail.count * sizeof(float), unit * sizeof(float));
  Padded weights(tail.weights.data, tail.count * weight_bytes, unit * weight_bytes);
  std::array<PaddedBlocks, 3> moments;
  Holding tile = {unit,
                  {weights.data(), unit, tail.weights.dtype},
                  as<float>(master.data()),
                  as<float>(gradient.data()),
                  {},
                  tail.moment_count};
  for (std::size_t i = 0; i < tail.moment_count; ++i)
    tile.moments[i] = moments[i].fetch(tail.moments[i], tail.count, unit);
  loop(tile, coefficients, counters);
  weights.put_back();
  master.put_back();  // Last, since fp32 weights are their own master.
  for (std::size_t i = 0; i < tail.moment_count; ++i) moments[i].put_back();
}

void update_part(const Holding& part, const Coefficients& coefficients,
                 const NoiseCounters& counters) {
  const UpdateTile loop = loop_for(part);
  const std::size_t unit = tile_unit(part.moments[kFirst].format.block_size);
  const std::size_t size = tile_size(part.moments[kFirst].format.block_size);
  const std::size_t whole = part.count / unit * unit;
  for (std::size_t first = 0; first < whole; first += size) {
    loop(part.slice(first, std::min(size, whole - first)), coefficients, advanced(counters, first));
  }
  if (whole == part.count) return;
  update_tail(loop, part.slice(whole, part.count - whole), unit, coefficients,
              advanced(counters, whole));
}

void refresh_part(const Holding& part) {
  const std::size_t whole = part.count / kLargestBlock * kLargestBlock;
  for (std::size_t first = 0; first < whole; first += kLargestBlock)
    refresh_tile(part.slice(first, kLargestBlock));
  const Holding tail = part.slice(whole, part.count - whole);
  const std::size_t count = hwy::RoundUpTo(tail.count, kQuad);
  const std::size_t weight_bytes = width(tail.weights.dtype);
  Padded master(tail.master, tail.count * sizeof(float), count * sizeof(float));
  Padded weights(tail.weights.data, tail.count * weight_bytes, count * weight_bytes);
  refresh_tile({count, {weights.data(), count, tail.weights.dtype}, as<float>(master.data())});
  master.put_back();
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mpx::detail {

HWY_EXPORT(update_part);
HWY_EXPORT(refresh_part);

void update(const Holding& part, const Coefficients& coefficients, const NoiseCounters& counters) {
  HWY_DYNAMIC_DISPATCH(update_part)(part, coefficients, counters);
}

void refresh_master(const Holding& part) {
  if (part.weights.dtype != DType::fp32) HWY_DYNAMIC_DISPATCH(refresh_part)(part);
}

}  // namespace mpx::detail
#endif
