#pragma once

#include "reduce/kernels.hpp"

namespace mpx::detail {

// Runs a compression in host memory, and returns its flag. The caller holds a StandardFloatMode.
bool run_compression(const Compression& job);

}  // namespace mpx::detail
