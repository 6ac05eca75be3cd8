// A thread's reads and writes of a run of neighbouring elements. Kernels touch global memory only
// through CUDA's load and store functions, and so say how each access is cached. A kernel
// touches a payload once, so payloads are accessed as evict-first.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "reduce/cuda/lane.cuh"
#include "reduce/cuda/launch.hpp"

namespace mpx::detail::gpu {

// Elements as they lie in memory. Every index into them is a constant, so they stay in registers.
template <std::size_t kBytes>
using Words = std::array<std::uint32_t, kBytes / 4>;

template <std::size_t kWidth, std::size_t N>
MPX_LANE Bits code_at(const std::array<std::uint32_t, N>& words, std::size_t index) {
  constexpr std::uint32_t kMask = ~std::uint32_t{0} >> (32 - 8 * kWidth);
  return static_cast<Bits>(words[index * kWidth / 4] >> (index * kWidth % 4 * 8) & kMask);
}

// The place holds zeros, and `code` fits it.
template <std::size_t kWidth, std::size_t N>
MPX_LANE void put_code(std::array<std::uint32_t, N>& words, std::size_t index, Bits code) {
  words[index * kWidth / 4] |= static_cast<std::uint32_t>(code) << (index * kWidth % 4 * 8);
}

template <std::size_t kBytes>
MPX_LANE bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % (kBytes < 16 ? kBytes : 16) == 0;
}

// These two need is_aligned().
template <std::size_t kBytes>
MPX_LANE Words<kBytes> load_words(const std::byte* from) {
  if constexpr (kBytes == 8) {
    const uint2 x = __ldcs(reinterpret_cast<const uint2*>(from));
    return {x.x, x.y};
  } else {
    Words<kBytes> words;
#pragma unroll
    for (std::size_t i = 0; i < kBytes / 4; i += 4) {
      const uint4 x = __ldcs(reinterpret_cast<const uint4*>(from + 4 * i));
      words[i] = x.x, words[i + 1] = x.y, words[i + 2] = x.z, words[i + 3] = x.w;
    }
    return words;
  }
}

template <std::size_t kBytes, std::size_t N>
MPX_LANE void store_words(const std::array<std::uint32_t, N>& words, std::byte* to) {
  if constexpr (kBytes == 4) {
    __stcs(reinterpret_cast<std::uint32_t*>(to), words[0]);
  } else if constexpr (kBytes == 8) {
    __stcs(reinterpret_cast<uint2*>(to), uint2{words[0], words[1]});
  } else {
#pragma unroll
    for (std::size_t i = 0; i < kBytes / 4; i += 4) {
      __stcs(reinterpret_cast<uint4*>(to + 4 * i),
             uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }
}

template <std::size_t kWidth>
using Unsigned = std::conditional_t<kWidth == 1, std::uint8_t,
                                    std::conditional_t<kWidth == 2, std::uint16_t, std::uint32_t>>;

// Element by element, with zeros after the last.
template <std::size_t kWidth>
MPX_LANE Words<kRun * kWidth> load_ragged(const std::byte* from, int count) {
  Words<kRun* kWidth> words = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count)
      put_code<kWidth>(words, i, __ldcs(reinterpret_cast<const Unsigned<kWidth>*>(from) + i));
  }
  return words;
}

template <std::size_t kWidth>
MPX_LANE Words<kRun * kWidth> load_run(const std::byte* from, int count) {
  if (count == kRun && is_aligned<kRun * kWidth>(from)) return load_words<kRun * kWidth>(from);
  return load_ragged<kWidth>(from, count);
}

template <std::size_t kWidth, std::size_t N>
MPX_LANE void store_run(const std::array<std::uint32_t, N>& words, std::byte* to, int count) {
  if (count == kRun && is_aligned<kRun * kWidth>(to)) return store_words<kRun * kWidth>(words, to);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const auto code = static_cast<Unsigned<kWidth>>(code_at<kWidth>(words, i));
    if (i < count) __stcs(reinterpret_cast<Unsigned<kWidth>*>(to) + i, code);
  }
}

// How many of `total` elements the run from `first` has.
MPX_LANE int run_count(std::size_t first, std::size_t total) {
  return first >= total ? 0 : total - first < kRun ? static_cast<int>(total - first) : kRun;
}

// A run whose width is known only at run time. Its elements come first.
using AnyRun = Words<kRun * sizeof(float)>;

template <std::size_t kTo, std::size_t kFrom>
MPX_LANE std::array<std::uint32_t, kTo> resized(const std::array<std::uint32_t, kFrom>& words) {
  std::array<std::uint32_t, kTo> result = {};
#pragma unroll
  for (std::size_t i = 0; i < (kTo < kFrom ? kTo : kFrom); ++i) result[i] = words[i];
  return result;
}

MPX_LANE AnyRun load_any(const std::byte* array, std::size_t width, std::size_t first, int count) {
  if (width == 1) return resized<kRun>(load_run<1>(array + first, count));
  if (width == 2) return resized<kRun>(load_run<2>(array + 2 * first, count));
  return load_run<4>(array + 4 * first, count);
}

MPX_LANE void store_any(const AnyRun& run, std::byte* array, std::size_t width, std::size_t first,
                        int count) {
  if (width == 1) return store_run<1>(run, array + first, count);
  if (width == 2) return store_run<2>(run, array + 2 * first, count);
  store_run<4>(run, array + 4 * first, count);
}

// A small struct that is made of 4-byte words.
template <class T>
MPX_LANE T load_struct(const T* from) {
  Words<sizeof(T)> words;
#pragma unroll
  for (std::size_t i = 0; i < words.size(); ++i)
    words[i] = __ldca(reinterpret_cast<const std::uint32_t*>(from) + i);
  return __builtin_bit_cast(T, words);
}

template <class T>
MPX_LANE void store_struct(T* to, const T& value) {
  const auto words = __builtin_bit_cast(Words<sizeof(T)>, value);
#pragma unroll
  for (std::size_t i = 0; i < words.size(); ++i)
    __stwb(reinterpret_cast<std::uint32_t*>(to) + i, words[i]);
}

}  // namespace mpx::detail::gpu
