// The parameter of the optimizer's kernels, and the kernels themselves.
#pragma once

#include "kernels/coefficients.hpp"
#include "mpx/adamw_options.hpp"
#include "mpx/blocks.hpp"
#include "reduce/cuda/launch.hpp"

namespace mpx::detail::gpu {

// A part. All but the trainer's weights, and so an fp32 master, is aligned to 16 bytes.
struct Update {
  std::byte* master = nullptr;
  const std::byte* gradient = nullptr;
  std::byte* weights = nullptr;
  std::array<std::byte*, 3> codes = {};
  std::array<std::byte*, 3> scales = {};
  std::uint64_t count = 0;
  Coefficients coefficients = {};
  DType weight_type = DType::fp32;
};

// A tile has a run for each thread.
struct Updates {
  BlockFormat first;
  BlockFormat second;  // And its maximum.
  JobTable<Update, 29> table;
};

Kernel update_kernel(StateFormat format, bool amsgrad);

Kernel refresh_kernel();

}  // namespace mpx::detail::gpu
