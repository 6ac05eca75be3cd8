// The host's BlockEncoding and BlockDecoding. The caller holds a StandardFloatMode.
#pragma once

#include "reduce/kernels.hpp"

namespace mpx::detail {

// Each returns whether it raised the flag.
bool run_encoding(const BlockEncoding& job);
bool run_decoding(const BlockDecoding& job);

}  // namespace mpx::detail
