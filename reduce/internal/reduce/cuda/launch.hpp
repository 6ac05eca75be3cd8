// What the host hands a kernel. Each takes one parameter.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "mpx/buffer.hpp"

namespace mpx::detail::gpu {

inline constexpr unsigned kThreads = 256;

// The elements of a thread, in kernels that take any alignment.
inline constexpr int kRun = 8;

// A block of a scaled format is never split between two blocks of threads.
constexpr unsigned threads_for_blocks_of(std::size_t block_size) {
  return block_size / kRun > kThreads ? static_cast<unsigned>(block_size / kRun) : kThreads;
}

// Beyond this, a block takes several tiles.
inline constexpr unsigned kMostBlocks = 1U << 20;

// One compiled kernel. Only files that nvcc compiles can make one.
struct Kernel {
  const void* function = nullptr;
  cudaError_t (*start)(const void* function, const cudaLaunchConfig_t& config,
                       const void* parameter) = nullptr;

  // These work on the current device, and throw an Error.
  void launch(const void* parameter, std::uint64_t tiles, Stream stream,
              unsigned threads = kThreads, unsigned most_blocks = kMostBlocks) const;
  // Otherwise the first launch does it, and may wait for the device.
  void load() const;
};

// Independent jobs that share a launch, so that a list of many small tensors costs few. Each is cut
// into tiles, and a block takes a tile at a time.
template <class Job, std::size_t kCapacity>
struct JobTable {
  std::uint32_t count = 0;
  std::array<std::uint64_t, kCapacity> ends;  // How many tiles the jobs up to each have.
  std::array<Job, kCapacity> jobs;

  [[nodiscard]] constexpr std::uint64_t tiles() const { return count == 0 ? 0 : ends[count - 1]; }
  [[nodiscard]] bool full() const { return count == kCapacity; }

  void add(const Job& job, std::uint64_t job_tiles) {
    ends[count] = tiles() + job_tiles;
    jobs[count++] = job;
  }
};

constexpr std::uint64_t tiles_of(std::size_t count, std::size_t tile) {
  return (count + tile - 1) / tile;
}

}  // namespace mpx::detail::gpu
