#pragma once

#include "reduce/device_kernels.hpp"

namespace mpx::detail::gpu {

std::unique_ptr<Sequence> make_sequence(int device);
std::unique_ptr<Timestamp> make_timestamp(int device);

}  // namespace mpx::detail::gpu
