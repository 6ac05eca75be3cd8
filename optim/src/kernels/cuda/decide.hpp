// The parameter of the kernel that decides a step, and the kernels of that file.
#pragma once

#include "kernels/decision.hpp"
#include "reduce/cuda/launch.hpp"

namespace mpx::detail::gpu {

// With more parameters or groups than fit, later launches take the verdict from the first.
struct Deciding {
  struct Entry {
    std::uint64_t seed;
    std::uint32_t parameter;
    std::uint32_t group;
  };

  Decision decision;
  bool is_first = true;
  std::uint32_t group_count = 0;
  std::uint32_t entry_count = 0;
  std::array<Hyperparameters, 16> groups = {};
  std::array<Entry, 200> entries = {};
};

Kernel open_kernel();
Kernel decide_kernel();

}  // namespace mpx::detail::gpu
