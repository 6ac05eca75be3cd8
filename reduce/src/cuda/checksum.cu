// A hash that threads can take in any order: the sum of one for each 8 bytes and their place. That
// one is a bijection, so a change within 8 such bytes always shows.
#include "cuda/jobs.hpp"
#include "reduce/cuda/grid.cuh"
#include "reduce/cuda/memory.cuh"

namespace mpx::detail::gpu {
namespace {

// The finalizer of SplitMix64.
MPX_LANE std::uint64_t hash_of(std::uint32_t low, std::uint32_t high, std::uint64_t place) {
  std::uint64_t x = (std::uint64_t{high} << 32 | low) + (place + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

__global__ __launch_bounds__(kThreads) void checksum(const __grid_constant__ Checksum job) {
  static_assert(kRun == 8);
  const std::uint64_t apart = std::uint64_t{gridDim.x} * kThreads * 16;
  std::uint64_t sum = 0;
  for (std::uint64_t at = (std::uint64_t{blockIdx.x} * kThreads + threadIdx.x) * 16; at < job.bytes;
       at += apart) {
    Words<16> words;
    if (job.bytes - at >= 16 && is_aligned<16>(job.data)) {
      words = load_words<16>(job.data + at);
    } else {
      const Words<8> first = load_run<1>(job.data + at, run_count(at, job.bytes));
      const Words<8> second = load_run<1>(job.data + at + 8, run_count(at + 8, job.bytes));
      words = {first[0], first[1], second[0], second[1]};
    }
    sum += hash_of(words[0], words[1], at) + hash_of(words[2], words[3], at + 8);
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  if (threadIdx.x % kWarp == 0) atomicAdd(reinterpret_cast<unsigned long long*>(job.total), sum);
}

}  // namespace

Kernel checksum_kernel() { return kernel_of(checksum); }

}  // namespace mpx::detail::gpu
