// Threads, warps and blocks. A thread is a fiber that runs until it must wait for others. Blocks,
// warps and lanes run forwards or backwards at random, so that code which counts on an order goes
// wrong.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace mpx::sim {

// Runs `kernel` once for each thread. One grid runs at a time.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// For a thread of the grid. Every lane of its warp must come, or every thread of its block.
std::uint64_t shuffle(std::uint64_t value, unsigned from_lane);
void wait_for_block();

}  // namespace mpx::sim
