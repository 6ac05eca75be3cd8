// The parameter of the kernels on the optimizer's state, and the kernels themselves.
#pragma once

#include "kernels/coefficients.hpp"
#include "kernels/exact_sum.hpp"
#include "mpx/adamw_options.hpp"
#include "mpx/blocks.hpp"
#include "reduce/cuda/launch.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail::gpu {

// A part. All but the trainer's weights and gradient, and so an fp32 master, is aligned to 16
// bytes.
struct Update {
  std::byte* master = nullptr;
  const std::byte* gradient = nullptr;
  std::byte* weights = nullptr;
  std::array<std::byte*, 3> codes = {};
  std::array<std::byte*, 3> scales = {};
  std::uint64_t count = 0;
  Coefficients coefficients = {};
  DType weight_type = DType::fp32;
  DType gradient_type = DType::fp32;
  bool has_remainder = false;
  // Where the coefficients are in a table: which, and the part's first element modulo 2^32.
  std::uint32_t parameter = 0;
  std::uint32_t first = 0;
};

// A tile has a run for each thread.
struct Updates {
  BlockFormat first;
  BlockFormat second;                   // And its maximum.
  const StatusData* verdict = nullptr;  // These two are null, unless the device has decided.
  const Coefficients* coefficients = nullptr;
  ExactSum* sum = nullptr;  // These two are for the kernel of powers.
  bool squares = false;
  JobTable<Update, 26> table;
};

Kernel update_kernel(StateFormat format, bool amsgrad);

Kernel refresh_kernel();

// Each of its blocks ends with atomic additions, so launch it with few blocks.
Kernel powers_kernel();

}  // namespace mpx::detail::gpu
