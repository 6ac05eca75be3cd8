#pragma once

#include "host/pass.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// A source in host memory, from element `first` on.
Operand operand_of(const Source& source, std::size_t first);

// Runs a reduction in host memory, and returns its flag. The sources are read from element
// `skipped` on. The caller holds a StandardFloatMode.
bool reduce_tree(const Reduction& job, std::size_t skipped = 0);

}  // namespace mpx::detail
