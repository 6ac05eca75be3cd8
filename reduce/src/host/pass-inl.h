// The loops of a Pass, for one Highway target.
//
// A fused loop takes the common case: a sum whose results are in range. It stops before the first
// quad that is anything else. The general loops, which decode, combine and encode a tile with the
// full rules, take over for one tile, and the fused loop resumes.

#if defined(MPX_REDUCE_PASS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_PASS_INL_H
#undef MPX_REDUCE_PASS_INL_H
#else
#define MPX_REDUCE_PASS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "host/pass.hpp"
#include "reduce/host/tuned-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

inline constexpr std::size_t kTile = 256;
static_assert(kTile % kQuad == 0);

// Operands come from another core's cache or from memory, with a long latency either way.
inline constexpr std::size_t kPrefetchBytes = 2048;

template <std::size_t kWidth>
MPX_LANE void prefetch_quad(const std::byte* from) {
  for (std::size_t at = 0; at < kQuad * kWidth; at += 64) __builtin_prefetch(from + at);
}

enum class Operands { one, two, two_weighted };

// Returns the index of the first element that it left undone.
template <DType In, DType Out, Operands kOperands>
std::size_t fused_loop(const Pass& pass, std::size_t begin, std::size_t end) {
  using Load = typename Passage<In, Out>::Load;
  using Store = typename Passage<In, Out>::Store;
  // The units are folded into the constants. Should one of those overflow, no result is in range.
  // Should the factor underflow, it has lost bits.
  constexpr float kUnit = (kOperands == Operands::two ? Load::kUnit : 1) / Store::kUnit;
  if (kUnit < 1 && pass.factor * kUnit * (1 / kUnit) != pass.factor) return begin;
  const Floats weight_a = floats(pass.a.weight * Load::kUnit);
  const Floats weight_b = floats(pass.b.weight * Load::kUnit);
  const Floats factor = floats(pass.factor * kUnit);
  const std::byte* const a = pass.a.data;
  const std::byte* const b = pass.b.data;
  std::byte* const first = pass.sinks[0];
  std::byte* const second = pass.sinks[1];

  const auto compute = [&](std::size_t i) HWY_ATTR __attribute__((always_inline)) {
    prefetch_quad<width(In)>(a + i * width(In) + kPrefetchBytes);
    const Quad x = Load::load(a + i * width(In));
    if constexpr (kOperands == Operands::one) return x * weight_a * factor;
    prefetch_quad<width(In)>(b + i * width(In) + kPrefetchBytes);
    const Quad y = Load::load(b + i * width(In));
    if constexpr (kOperands == Operands::two) return (x + y) * factor;
    return (x * weight_a + y * weight_b) * factor;
  };
  // An inf or NaN among the operands survives every operation, so the store's one test finds all.
  const auto store = [&](const Quad& x, std::size_t i) HWY_ATTR __attribute__((always_inline)) {
    const std::size_t at = i * width(Out);
    return Store::store(x, first + at, second != nullptr ? second + at : nullptr);
  };

  // A quad is computed while the one before it is stored. Each half is a long chain, and the
  // processor does not look far enough ahead to overlap them by itself.
  std::size_t i = begin;
  if (i + kQuad > end) return i;
  Quad x = compute(i);
  for (; i + 2 * kQuad <= end; i += kQuad) {
    const Quad next = compute(i + kQuad);
    if (HWY_UNLIKELY(!store(x, i))) return i;
    x = next;
  }
  return store(x, i) ? i + kQuad : i;
}

// The tile loops take whole quads.
template <DType T>
void decode_loop(const std::byte* from, float weight, float* to, std::size_t count) {
  for (std::size_t i = 0; i < count; i += kQuad) {
    store_quad(Loader<T>::load(from + i * width(T)) * floats(Loader<T>::kUnit) * floats(weight),
               to + i);
  }
}

template <DType T>
bool encode_loop(const float* from, float factor, std::byte* to, std::size_t count) {
  Mask flagged = no_lanes();
  for (std::size_t i = 0; i < count; i += kQuad) {
    const Quad x = load_quad(from + i) * floats(factor);
    store_codes<width(T)>({encode<T>(x.a, flagged), encode<T>(x.b, flagged),
                           encode<T>(x.c, flagged), encode<T>(x.d, flagged)},
                          to + i * width(T));
  }
  return any(flagged);
}

template <DType T>
bool round_loop(float* values, std::size_t count) {
  Mask flagged = no_lanes();
  for (std::size_t i = 0; i < count; i += kQuad) {
    const Quad x = load_quad(values + i);
    if (HWY_LIKELY(in_range<T>(x))) {
      store_quad(each(MPX_INLINE(round_in_range<T>), x), values + i);
      continue;
    }
    for (float* at = values + i; at < values + i + kQuad; at += kLanes)
      hn::StoreU(decode<T>(encode<T>(hn::LoadU(FloatTag(), at), flagged)), FloatTag(), at);
  }
  return any(flagged);
}

template <Op kOp>
bool combine_loop(float* a, const float* b, std::size_t count) {
  Mask flagged = no_lanes();
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Floats x = hn::Load(FloatTag(), a + i);
    const Floats y = hn::Load(FloatTag(), b + i);
    if constexpr (kOp == Op::sum) {
      hn::Store(Add(x, y), FloatTag(), a + i);
    } else {
      flagged = Or(flagged, Or(not_finite(x), not_finite(y)));
      hn::Store(extreme<kOp == Op::max>(x, y), FloatTag(), a + i);
    }
  }
  return any(flagged);
}

using FusedLoop = std::size_t (*)(const Pass&, std::size_t, std::size_t);
using FusedLoops = std::array<FusedLoop, 3>;  // By Operands.

// The fused loops keep a type, or lead to or from fp32. A sum's tree needs no others.
struct TypeLoops {
  void (*decode)(const std::byte*, float, float*, std::size_t);
  bool (*encode)(const float*, float, std::byte*, std::size_t);
  bool (*round)(float*, std::size_t);
  FusedLoops within, to_fp32, from_fp32;
};

template <DType In, DType Out>
inline constexpr FusedLoops kFused = {fused_loop<In, Out, Operands::one>,
                                      fused_loop<In, Out, Operands::two>,
                                      fused_loop<In, Out, Operands::two_weighted>};

template <DType T>
inline constexpr TypeLoops kLoopsOf = {decode_loop<T>,         encode_loop<T>,
                                       round_loop<T>,          kFused<T, T>,
                                       kFused<T, DType::fp32>, kFused<DType::fp32, T>};

inline constexpr auto kLoops = table_of_floats<TypeLoops>([](auto type) { return kLoopsOf<type>; });

inline FusedLoop find_fused_loop(const Pass& pass) {
  Operands operands = Operands::one;
  if (pass.b.data != nullptr) {
    if (pass.op == Op::max || pass.op == Op::min || pass.a.dtype != pass.b.dtype) return nullptr;
    operands = pass.a.weight == 1 && pass.b.weight == 1 ? Operands::two : Operands::two_weighted;
  }
  const auto index = static_cast<std::size_t>(operands);
  if (pass.a.dtype == pass.out) return kLoops[index_of(pass.out)].within[index];
  if (pass.out == DType::fp32) return kLoops[index_of(pass.a.dtype)].to_fp32[index];
  if (pass.a.dtype == DType::fp32) return kLoops[index_of(pass.out)].from_fp32[index];
  return nullptr;
}

// Up to kTile elements from `begin`. A short last quad is padded with zeros, which raise the
// flag only under a weight that is not finite, when the real elements raise it too.
inline bool general_tile(const Pass& pass, std::size_t begin, std::size_t count) {
  HWY_ALIGN std::array<float, kTile> a;
  HWY_ALIGN std::array<float, kTile> b;
  HWY_ALIGN std::array<std::byte, kTile * sizeof(float)> codes;
  const std::size_t padded = hwy::RoundUpTo(count, kQuad);

  const auto decode_operand = [&](const Operand& operand, float* to) {
    const std::size_t size = width(operand.dtype);
    const std::byte* from = operand.data + begin * size;
    if (padded != count) {
      std::memcpy(codes.data(), from, count * size);
      std::memset(codes.data() + count * size, 0, (padded - count) * size);
      from = codes.data();
    }
    kLoops[index_of(operand.dtype)].decode(from, operand.weight, to, padded);
  };

  bool flagged = false;
  decode_operand(pass.a, a.data());
  if (pass.b.data != nullptr) {
    decode_operand(pass.b, b.data());
    const auto combine = pass.op == Op::max   ? combine_loop<Op::max>
                         : pass.op == Op::min ? combine_loop<Op::min>
                                              : combine_loop<Op::sum>;
    flagged = combine(a.data(), b.data(), padded);
  }
  flagged |= kLoops[index_of(pass.out)].encode(a.data(), pass.factor, codes.data(), padded);
  const std::size_t size = width(pass.out);
  for (std::byte* sink : pass.sinks) {
    if (sink != nullptr) std::memcpy(sink + begin * size, codes.data(), count * size);
  }
  return flagged;
}

inline bool float_pass(const Pass& pass, std::size_t count) {
  const FusedLoop fused = find_fused_loop(pass);
  bool flagged = false;
  for (std::size_t done = 0;; done += kTile) {
    if (fused != nullptr) done = fused(pass, done, count);
    if (done >= count) return flagged;
    flagged |= general_tile(pass, done, std::min(kTile, count - done));
  }
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
