#pragma once

#include <memory>

#include "comm/tuning.hpp"
#include "mpx/communicator.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// What a communicator is made of.
struct Parts {
  std::shared_ptr<Transport> host;  // For control, and for data in host memory.
  // For data in device memory: both or neither.
  std::shared_ptr<Transport> device = {};
  std::shared_ptr<Kernels> device_kernels = {};
  Tuning tuning = {};
};

// Collective.
Communicator assemble(const Parts& parts, const CommOptions& options);

}  // namespace mpx::detail
