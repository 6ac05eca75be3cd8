// CUDA's language for a host compiler. It is included ahead of each kernel source. The conversions
// of fp16, bf16 and fp8 are NVIDIA's own, from the same headers that nvcc uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "sim/fault.hpp"
#include "sim/memory.hpp"
#include "sim/threads.hpp"

namespace mpx::sim {

cudaError_t launch(const cudaLaunchConfig_t& config, const void* function,
                   std::function<void()> thread);

template <class Parameter>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameter),
                   const Parameter& parameter) {
  return launch(*config, reinterpret_cast<const void*>(kernel), [=] { kernel(parameter); });
}

template <Access kAccess = Access::load, class T>
T load(const T* address) {
  T value;
  std::memcpy(&value, reach(address, sizeof(T), kAccess), sizeof(T));
  return value;
}

template <class T>
void store(T* address, std::type_identity_t<T> value) {
  std::memcpy(reach(address, sizeof(T), Access::store), &value, sizeof(T));
}

inline std::atomic_ref<std::uint64_t> host_word(const std::uint64_t* address) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(reach(address, 8, Access::load)));
}

// A GPU's NaN keeps no sign or payload.
inline float arithmetic(float result) {
  return std::isnan(result) ? std::bit_cast<float>(0x7FFFFFFF) : result;
}

}  // namespace mpx::sim

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.

#undef __forceinline__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __forceinline__ inline
// Resident blocks share it, so none may keep a value there while it signals or polls.
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__
#define cudaLaunchKernelEx ::mpx::sim::launch

#define __ldg ::mpx::sim::load<::mpx::sim::Access::non_coherent_load>
#define __ldca ::mpx::sim::load
#define __ldcg ::mpx::sim::load
#define __ldcs ::mpx::sim::load
#define __stcg ::mpx::sim::store
#define __stcs ::mpx::sim::store
#define __stwb ::mpx::sim::store

// These two are for memory that a host thread uses at the same time.
inline std::uint64_t __ldcv(const std::uint64_t* address) {
  return mpx::sim::host_word(address).load();
}
inline void __stwt(const std::uint64_t* address, std::uint64_t value) {
  mpx::sim::host_word(address).store(value);
}

// Each reading is half a millisecond after the last.
inline long long clock64() {
  static long long now = 0;
  return now += 1 << 20;
}

inline void atomicOr(unsigned* address, unsigned bits) {
  mpx::sim::store(address, mpx::sim::load(address) | bits);
}
template <class T>
T atomicMax(T* address, T value) {
  const T old = mpx::sim::load(address);
  mpx::sim::store(address, std::max(old, value));
  return old;
}
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  const T old = mpx::sim::load(address);
  mpx::sim::store(address, old + value);
  return old;
}
inline unsigned atomicInc(unsigned* address, unsigned limit) {
  const unsigned old = mpx::sim::load(address);
  mpx::sim::store(address, old >= limit ? 0 : old + 1);
  return old;
}

inline void __threadfence() {}
inline int __syncthreads_or(int vote) {
  return mpx::sim::running_block().wait_for_all(vote != 0) ? 1 : 0;
}
inline void __syncthreads() { __syncthreads_or(0); }

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  if (lanes != ~0U) mpx::sim::fault("only whole warps shuffle here");
  std::uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  word = mpx::sim::running_block().shuffle(word, threadIdx.x ^ distance);
  std::memcpy(&value, &word, sizeof value);
  return value;
}

// The C library declares some of these names for itself.
#define __fadd_rn(a, b) ::mpx::sim::arithmetic((a) + (b))
#define __fsub_rn(a, b) ::mpx::sim::arithmetic((a) - (b))
#define __fmul_rn(a, b) ::mpx::sim::arithmetic((a) * (b))
#define __fdiv_rn(a, b) ::mpx::sim::arithmetic((a) / (b))
#define __fsqrt_rn(a) ::mpx::sim::arithmetic(std::sqrt(a))

inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __int_as_float(int value) { return std::bit_cast<float>(value); }
inline long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }
inline int __ffs(int value) { return __builtin_ffs(value); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (unsigned i = 0; i < 4; ++i) {
    result |= static_cast<unsigned>(bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  }
  return result;
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
