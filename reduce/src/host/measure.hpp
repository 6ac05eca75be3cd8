// The host loops that find sizes: norms, and the amax of a saturating cast. The caller holds a
// StandardFloatMode.
#pragma once

#include "reduce/kernels.hpp"

namespace mpx::detail {

// Adds in an order that does not depend on the target.
void run_measurement(const Measurement& job);

// Returns whether an input was inf or NaN.
bool run_saturation(const Saturation& job);

}  // namespace mpx::detail
