// The host's kernels. The caller holds a StandardFloatMode. Those that return give the flag.
#pragma once

#include "host/pass.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// A source in host memory, from element `first` on.
Operand operand_of(const Source& source, std::size_t first);

// The sources are read from element `skipped` on.
bool reduce_tree(const Reduction& job, std::size_t skipped = 0);
bool run_compression(const Compression& job);
bool run_encoding(const BlockEncoding& job);
bool run_decoding(const BlockDecoding& job);
bool run_saturation(const Saturation& job);
// Adds in an order that does not depend on the target.
void run_measurement(const Measurement& job);

}  // namespace mpx::detail
