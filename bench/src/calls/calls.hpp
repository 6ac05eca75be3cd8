#pragma once

#include <cstddef>

#include "mpx/device.hpp"

namespace mpx::bench {

// Prints what small calls cost the host and this GPU. The ranks of a collective are threads that
// share it, and its buffers have up to `most_bytes`.
void time_calls(const Device& device, std::size_t most_bytes, int samples);

}  // namespace mpx::bench
