#include "host/loops.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "host/measure.cpp"
#include <hwy/foreach_target.h>

#include "reduce/host/quad-inl.h"
#include "reduce/scaling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// The loops take multiples of this. Each of as many sums takes the same elements on every target.
constexpr std::size_t kSums = 16;
constexpr std::size_t kTile = 1024;
using Tile = std::array<float, kTile>;

// `count` elements from `first`, times their multiplier, and then zeros up to a multiple of kSums.
const float* widen(const Source& source, std::size_t first, std::size_t count, Tile& tile) {
  const Operand operand = operand_of(source, first);
  if (operand.dtype == DType::fp32 && operand.weight == 1 && count % kSums == 0) {
    return as<float>(operand.data);
  }
  run_pass({.a = operand, .b = {}, .sinks = {reinterpret_cast<std::byte*>(tile.data())}}, count);
  std::fill(tile.begin() + count, tile.begin() + hwy::RoundUpTo(count, kSums), 0.0F);
  return tile.data();
}

template <int kPower>
double add_powers(const float* values, std::size_t count) {
  using Tag = hn::ScalableTag<double>;
  constexpr std::size_t kWide = hn::MaxLanes(Tag());
  // std::array's functions are not compiled for the target, so NEON's cannot be inlined into them.
  hn::Vec<Tag> sums[kSums / kWide];
  for (auto& sum : sums) sum = hn::Zero(Tag());
  for (std::size_t i = 0; i < count; i += kSums) {
#pragma GCC unroll 16
    for (std::size_t j = 0; j < kSums / kWide; ++j) {
      const auto x =
          hn::PromoteTo(Tag(), hn::LoadU(hn::Rebind<float, Tag>(), values + i + j * kWide));
      // A float's square is exact in fp64, so it does not matter whether MulAdd fuses.
      sums[j] = kPower == 2 ? hn::MulAdd(x, x, sums[j]) : Add(Abs(x), sums[j]);
    }
  }
  std::array<double, kSums> lanes{};
  for (std::size_t j = 0; j < kSums / kWide; ++j) hn::StoreU(sums[j], Tag(), &lanes[j * kWide]);
  for (std::size_t half = kSums / 2; half > 0; half /= 2) {
    for (std::size_t j = 0; j < half; ++j) lanes[j] += lanes[j + half];
  }
  return lanes[0];
}

float largest_lane(Bits sizes) {
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(BitsTag(), sizes)));
}

float largest_magnitude(const float* values, std::size_t count) {
  Bits most = bits(0);
  for (std::size_t i = 0; i < count; i += kLanes) {
    most = Max(most, magnitude(hn::LoadU(FloatTag(), values + i)));
  }
  return largest_lane(most);
}

template <class T>
void raise(T* amax, T size) {
  if (std::isnan(size) || size > *amax) *amax = size;
}

void measure_tiles(const Measurement& job) {
  Tile tile;
  for (std::size_t first = 0; first < job.count; first += kTile) {
    const std::size_t count = std::min(kTile, job.count - first);
    const float* values = widen(job.source, first, count, tile);
    if (job.power == 2) {
      *job.total += add_powers<2>(values, count);
    } else if (job.power == 1) {
      *job.total += add_powers<1>(values, count);
    } else if (std::isinf(job.power)) {
      raise<double>(job.total, largest_magnitude(values, count));
    } else {
      *job.total += std::accumulate(values, values + count, 0.0, [&](double sum, float x) {
        return sum + std::pow(std::abs(x) / *job.unit, job.power);
      });
    }
  }
}

bool saturate_tiles(const Saturation& job) {
  Tile tile;
  const Floats scale = floats(job.scale);
  const Bits largest = as_bits(floats(largest_value(job.out)));
  Bits most = bits(0);
  for (std::size_t first = 0; first < job.count; first += kTile) {
    const std::size_t count = std::min(kTile, job.count - first);
    const float* values = widen(job.source, first, count, tile);
    for (std::size_t i = 0; i < count; i += kLanes) {
      const Floats x = hn::LoadU(FloatTag(), values + i);
      most = Max(most, magnitude(x));
      hn::StoreU(saturated(x, scale, largest), FloatTag(), &tile[i]);
    }
    run_pass({.a = {reinterpret_cast<const std::byte*>(tile.data())},
              .b = {},
              .out = job.out,
              .sinks = {static_cast<std::byte*>(job.sink) + first * width(job.out)}},
             count);
  }
  const float amax = largest_lane(most);
  raise(job.amax, amax);
  return !std::isfinite(amax);
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mpx::detail {

HWY_EXPORT(measure_tiles);
HWY_EXPORT(saturate_tiles);

void run_measurement(const Measurement& job) { HWY_DYNAMIC_DISPATCH(measure_tiles)(job); }

bool run_saturation(const Saturation& job) { return HWY_DYNAMIC_DISPATCH(saturate_tiles)(job); }

}  // namespace mpx::detail
#endif
