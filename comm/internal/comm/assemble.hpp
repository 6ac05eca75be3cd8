#pragma once

#include "comm/tuning.hpp"
#include "mpx/communicator.hpp"

namespace mpx::detail {

struct Listing;

// What a communicator is made of.
struct Parts {
  std::shared_ptr<Transport> host;  // For control, and for data in host memory.
  // For tests on one GPU, in place of NCCL. Watchdog::watch() says what it must allow.
  std::shared_ptr<Transport> device = {};
  Tuning tuning = {};              // Before the environment is applied.
  const Listing* trial = nullptr;  // For tests: an algorithm that is forced.
};

// Collective.
Communicator assemble(const Parts& parts, const CommOptions& options);

}  // namespace mpx::detail
