// Stored state to fp32 values on the host, and back. The state lies in the memory of `kernels`,
// whose work on it has ended. The caller holds a StandardFloatMode.
#pragma once

#include "reduce/kernels.hpp"
#include "state/shard.hpp"

namespace mpx::detail {

void load_masters(const Holding& part, float* values, Kernels& kernels);
// It sets the weights too.
void store_masters(const float* values, const Holding& part, Kernels& kernels);
void clear_remainders(const Holding& part, Kernels& kernels);

// In adaptive8, decoding the first moment reads the second.
void load_moment(const Moments& from, std::size_t moment, std::span<float> values,
                 Kernels& kernels);
// It rounds to nearest, and keeps the other moments. In adaptive8 the first is only as precise as
// the second lets it be, so store the second first.
void store_moment(std::span<const float> values, std::size_t moment, const Moments& to,
                  Kernels& kernels);

// The largest code decodes to its block's amax only up to a rounding error. This replaces such
// values by the exact amax, so that storing them again gives the same scales. The moment is on the
// host.
void restore_amaxes(const Quantized& moment, std::span<float> values);

}  // namespace mpx::detail
