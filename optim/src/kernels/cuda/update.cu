// The fused AdamW pass. A thread loads all of its run at once, keeps the unrounded moments in
// registers while its block's threads agree on their amax, and writes each array once.
#include "kernels/cuda/jobs.hpp"
#include "reduce/cuda/scales.cuh"
#include "state/formats.hpp"
// After the lane type.
#include "kernels/adamw-inl.h"

namespace mpx::detail::gpu {
namespace {

using Run = Values<kRun>;
using NarrowWeights = Words<kRun * 2>;

template <DType T>
inline constexpr bool kIsScaled = is_scaled(T);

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
    const Run x = widen<T, kRun>(codes);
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
  Factors factors = {1, 1, Magnitudes<T>::kLargest};
  if constexpr (kIsScaled<T>)
    factors =
        encoding(format, block_amax(format, x), job.scales[moment], first, count).times(c.headroom);
  const Noise noise = (moment == 0 ? c.first_noise : c.second_noise).from(first);
  Words<kRun* kWidth> codes = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if constexpr (T == DType::fp32) {
      codes[i] = as_bits(x[i]);
    } else {
      const auto own = static_cast<Bits>(noise.start + i * noise.stride);
      put_code<kWidth>(codes, i, stochastic_code<T, kSigned>(factors, x[i], own));
    }
  }
  store_run<kWidth>(codes, job.codes[moment] + first * kWidth, count);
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
    master = load<kWhole, sizeof(float)>(job.master, at, count);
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
    Run v = old.second.decayed(updates.second, c.beta2);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      m[i] = next_first(c, m[i], gradient[i]);
      v[i] = next_second(c, v[i], gradient[i]);
    }
    store_moment<M, true>(m, updates.first, job, 0, c, at, count);
    store_moment<V, false>(v, updates.second, job, 1, c, at, count);
    if constexpr (kAmsgrad) {
      const Run before = old.maximum.decayed(updates.second, 1);
#pragma unroll
      for (int i = 0; i < kRun; ++i) v[i] = larger(before[i], v[i]);
      store_moment<V, false>(v, updates.second, job, 2, c, at, count);
    }

    Run w = widen<DType::fp32, kRun>(old.master);
    if (job.weight_type != DType::fp32) w = refreshed(job.weight_type, w, old.weights);
#pragma unroll
    for (int i = 0; i < kRun; ++i) w[i] = next_weight(c, w[i], m[i], Sqrt(v[i]));
    store_master(w, job, at, count);
    if (job.weight_type != DType::fp32)
      store_run<2>(rounded(job.weight_type, w), job.weights + 2 * at, count);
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
  static const auto all = table_of_formats([](auto m, auto v, auto kept) {
    return std::array{kernel_of(adamw<m, v, false>), kernel_of(adamw<m, kept, true>)};
  });
  return all[static_cast<std::size_t>(format)][amsgrad ? 1 : 0];
}

Kernel refresh_kernel() { return kernel_of(refresh); }

}  // namespace mpx::detail::gpu
