// The fused AdamW pass. A thread loads all of its run at once, keeps the unrounded moments in
// registers while its block's threads agree on their amax, and writes each array once.
#include "kernels/cuda/jobs.hpp"
#include "reduce/cuda/blocks.cuh"
#include "state/formats.hpp"
// After the lane type.
#include "kernels/adamw-inl.h"
#include "kernels/adaptive-inl.h"

namespace mpx::detail::gpu {
namespace {

using Run = Values<kRun>;
using NarrowWeights = Words<kRun * 2>;

template <DType T>
inline constexpr bool kIsScaled = is_scaled(T);
template <DType T>
inline constexpr bool kIsAdaptive = is_adaptive(T);

// With `kWhole`, the run is full and aligned.
template <bool kWhole, std::size_t kWidth>
MPX_LANE Words<kRun * kWidth> load(const std::byte* array, std::size_t first, int count) {
  if constexpr (kWhole) return load_words<kRun * kWidth>(array + first * kWidth);
  return load_run<kWidth>(array + first * kWidth, count);
}

template <DType T>
struct Moment {
  Words<kRun * kWidthOf<T>> codes;
  Bits scale = 0;

  template <bool kWhole>
  MPX_LANE void fetch(const BlockFormat& format, const Update& job, std::size_t moment,
                      std::size_t first, int count) {
    codes = load<kWhole, kWidthOf<T>>(job.codes[moment], first, count);
    if (kIsScaled<T> && (kWhole || count > 0))
      scale = load_scale(format, job.scales[moment], first);
  }

  // As on the host, a format with scales has `beta` in its factors.
  [[nodiscard]] MPX_LANE Run decayed(const BlockFormat& format, float beta) const {
    Run x;
    if constexpr (kIsAdaptive<T>) {
      x = int8_values(resized<kRun>(codes));
    } else {
      x = widen<T, kRun>(codes);
    }
    if constexpr (!kIsScaled<T>) return times(x, beta);
    const Factors factors = decoding(format, scale);
    return times(times(x, Mul(factors.first, beta)), factors.second);
  }
};

// All threads call it.
template <DType T, bool kSigned>
MPX_LANE void store_moment(const Run& x, const BlockFormat& format, const Update& job,
                           std::size_t moment, const Coefficients& c, std::size_t first,
                           int count) {
  constexpr std::size_t kWidth = kWidthOf<T>;
  Factors factors;
  if constexpr (!kIsScaled<T>) factors = {1, 1, Magnitudes<T>::kLargest};
  if constexpr (kIsScaled<T>)
    factors = encoding(format, block_amax(format, x), job.scales[moment], first, count)
                  .times(kIsAdaptive<T> ? 1 : c.headroom);
  const Noise noise = (moment == 0 ? c.first_noise : c.second_noise).from(first);
  Words<kRun* kWidth> codes = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    [[maybe_unused]] const auto own = static_cast<Bits>(noise.start + i * noise.stride);
    if constexpr (T == DType::fp32) {
      codes[i] = as_bits(x[i]);
    } else if constexpr (kIsAdaptive<T>) {
      put_code<kWidth>(codes, i, stochastic_int8(factors.product(x[i]), own));
    } else {
      put_code<kWidth>(codes, i, stochastic_code<T, kSigned>(factors, x[i], own));
    }
  }
  store_run<kWidth>(codes, job.codes[moment] + first * kWidth, count);
}

// Both moments of adaptive8. All threads call it.
MPX_LANE void store_adaptive(Run m, const Run& v, const BlockFormat& format, const Update& job,
                             const Coefficients& c, std::size_t first, int count) {
  Bits low = 0;
  Bits high = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    low = Max(low, smallness(as_bits(v[i])));
    high = Max(high, second_size(v[i]));
  }
  const auto group = static_cast<unsigned>(format.block_size / kRun);
  low = largest_in_group(low, group);
  const Bits scale =
      Ladder::scale_for(low, largest_in_group(high, group), as_bits(c.negligible_second()));
  if (count > 0 && (first & (format.block_size - 1)) == 0)
    __stcs(reinterpret_cast<Bits*>(job.scales[1]) + block_at(format, first), scale);
  const Ladder ladder = Ladder::of(scale);
  const Noise noise = c.second_noise.from(first);
  Words<kRun> codes = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const Bits rung =
        ladder.rounded(second_size(v[i]), static_cast<Bits>(noise.start + i * noise.stride));
    put_code<1>(codes, i, ladder.code_of(rung));
    m[i] = Mul(m[i], inverse_rough_root(rung));
  }
  store_run<1>(codes, job.codes[1] + first, count);
  store_moment<kInt8, true>(m, format, job, 0, c, first, count);
}

MPX_LANE NarrowWeights rounded(DType type, const Run& master) {
  bool ignored = false;
  return type == DType::bf16 ? narrow<DType::bf16>(master, ignored)
                             : narrow<DType::fp16>(master, ignored);
}

MPX_LANE Run refreshed(DType type, Run master, const NarrowWeights& weights) {
  const NarrowWeights expected = rounded(type, master);
  std::uint32_t changes = 0;
#pragma unroll
  for (std::size_t i = 0; i < weights.size(); ++i) changes |= weights[i] ^ expected[i];
  if (changes == 0) return master;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    master[i] = type == DType::bf16
                    ? current_master<DType::bf16>(master[i], code_at<2>(weights, i))
                    : current_master<DType::fp16>(master[i], code_at<2>(weights, i));
  }
  return master;
}

MPX_LANE void store_master(const Run& master, const Update& job, std::size_t first, int count) {
  Words<kRun * sizeof(float)> words;
#pragma unroll
  for (int i = 0; i < kRun; ++i) words[i] = as_bits(master[i]);
  store_run<sizeof(float)>(words, job.master + first * sizeof(float), count);
}

MPX_LANE Run current_masters(const Update& job, const AnyRun& kept, const NarrowWeights& weights) {
  Run master = widen<DType::fp32, kRun>(kept);
  if (job.weight_type == DType::fp32) return master;
  if (!job.has_remainder) return refreshed(job.weight_type, master, weights);
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    master[i] = joined_master(code_at<2>(weights, i), code_at<2>(kept, i));
  return master;
}

MPX_LANE void store_weights(const Run& master, const Update& job, std::size_t first, int count) {
  if (!job.has_remainder) store_master(master, job, first, count);
  if (job.weight_type == DType::fp32) return;
  const NarrowWeights weights = rounded(job.weight_type, master);
  store_run<2>(weights, job.weights + 2 * first, count);
  if (!job.has_remainder) return;
  NarrowWeights remainders = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    put_code<2>(remainders, i, remainder_of(master[i], code_at<2>(weights, i)));
  store_run<2>(remainders, job.master + 2 * first, count);
}

template <DType M, DType V, bool kAmsgrad>
struct Loaded {
  Words<kRun * sizeof(float)> gradient;
  Words<kRun * sizeof(float)> master;
  NarrowWeights weights = {};
  Moment<M> first;
  Moment<V> second;
  Moment<V> maximum;

  template <bool kWhole>
  MPX_LANE void fetch(const Updates& updates, const Update& job, std::size_t at, int count) {
    gradient = job.gradient_type == DType::fp32
                   ? load<kWhole, sizeof(float)>(job.gradient, at, count)
                   : resized<kRun>(load<kWhole, 2>(job.gradient, at, count));
    first.template fetch<kWhole>(updates.first, job, 0, at, count);
    second.template fetch<kWhole>(updates.second, job, 1, at, count);
    if constexpr (kAmsgrad) maximum.template fetch<kWhole>(updates.second, job, 2, at, count);
    master = job.has_remainder ? resized<kRun>(load<kWhole, 2>(job.master, at, count))
                               : load<kWhole, sizeof(float)>(job.master, at, count);
    if (job.weight_type != DType::fp32) weights = load<kWhole, 2>(job.weights, at, count);
  }
};

// Beyond a part's end a thread has zeros, which stay zeros and so leave its block's amax alone.
template <DType M, DType V, bool kAmsgrad>
__global__ __launch_bounds__(kMostThreads) void adamw(const __grid_constant__ Updates updates) {
  if (updates.verdict != nullptr && __ldca(&updates.verdict->found_inf) != 0) return;
  for_each_tile(updates.table, [&](const Update& job, std::uint64_t tile) {
    const std::size_t at = (tile * blockDim.x + threadIdx.x) * kRun;
    const int count = run_count(at, job.count);
    Loaded<M, V, kAmsgrad> old;
    if (count == kRun && is_aligned<16>(job.weights) && is_aligned<16>(job.gradient)) {
      old.template fetch<true>(updates, job, at, count);
    } else {
      old.template fetch<false>(updates, job, at, count);
    }

    const Coefficients c = updates.coefficients != nullptr
                               ? load_struct(updates.coefficients + job.parameter).from(job.first)
                               : job.coefficients;
    const Run gradient = job.gradient_type == DType::fp32 ? widen<DType::fp32, kRun>(old.gradient)
                         : job.gradient_type == DType::bf16
                             ? widen<DType::bf16, kRun>(old.gradient)
                             : widen<DType::fp16, kRun>(old.gradient);
    Run m = old.first.decayed(updates.first, c.beta1);
    Run v;
    if constexpr (kIsAdaptive<V>) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const Bits rung = Ladder::of(old.second.scale).rung_of(code_at<1>(old.second.codes, i));
        m[i] = Mul(m[i], rough_root(rung));
        v[i] = Mul(as_floats(rung), c.beta2);
      }
    } else {
      v = old.second.decayed(updates.second, c.beta2);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      m[i] = next_first(c, m[i], gradient[i]);
      v[i] = next_second(c, v[i], gradient[i]);
    }
    if constexpr (kIsAdaptive<V>) {
      store_adaptive(m, v, updates.first, job, c, at, count);
    } else {
      store_moment<M, true>(m, updates.first, job, 0, c, at, count);
      store_moment<V, false>(v, updates.second, job, 1, c, at, count);
    }
    if constexpr (kAmsgrad) {
      const Run before = old.maximum.decayed(updates.second, 1);
#pragma unroll
      for (int i = 0; i < kRun; ++i) v[i] = larger(before[i], v[i]);
      store_moment<V, false>(v, updates.second, job, 2, c, at, count);
    }

    Run w = current_masters(job, old.master, old.weights);
#pragma unroll
    for (int i = 0; i < kRun; ++i) w[i] = next_weight(c, w[i], m[i], Sqrt(v[i]));
    store_weights(w, job, at, count);
  });
}

__global__ __launch_bounds__(kThreads) void refresh(const __grid_constant__ Updates updates) {
  for_each_tile(updates.table, [&](const Update& job, std::uint64_t tile) {
    const std::size_t at = (tile * kThreads + threadIdx.x) * kRun;
    const int count = run_count(at, job.count);
    const Run master = widen<DType::fp32, kRun>(load<false, sizeof(float)>(job.master, at, count));
    store_master(refreshed(job.weight_type, master, load<false, 2>(job.weights, at, count)), job,
                 at, count);
  });
}

}  // namespace

Kernel update_kernel(StateFormat format, bool amsgrad) {
  static const auto all = table_of_formats([](auto m, auto v, auto m_kept, auto v_kept) {
    return std::array{kernel_of(adamw<m, v, false>), kernel_of(adamw<m_kept, v_kept, true>)};
  });
  return all[static_cast<std::size_t>(format)][amsgrad ? 1 : 0];
}

Kernel refresh_kernel() { return kernel_of(refresh); }

}  // namespace mpx::detail::gpu
