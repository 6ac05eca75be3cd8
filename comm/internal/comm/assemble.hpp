#pragma once

#include <limits>
#include <memory>

#include "comm/tuning.hpp"
#include "mpx/communicator.hpp"

namespace mpx::detail {

// As `ranks_per_host`, from a rank that has no options to give. Set-up then fails on all ranks.
inline constexpr int kUnreadableOptions = std::numeric_limits<int>::min();

// What a communicator is made of.
struct Parts {
  std::shared_ptr<Transport> host;  // For control, and for data in host memory.
  // For tests on one GPU: for data in device memory, in place of NCCL. Watchdog::watch() says what
  // it must allow.
  std::shared_ptr<Transport> device = {};
  Tuning tuning = {};
};

// Collective.
Communicator assemble(const Parts& parts, const CommOptions& options);

}  // namespace mpx::detail
