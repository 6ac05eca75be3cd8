// What peers need from CUDA. Each of these throws an Error that names the call that failed.
#pragma once

#include <array>
#include <memory>

#include "peer/launch.hpp"

namespace mpx::detail {

struct GpuIdentity {
  std::array<char, 16> uuid = {};
  std::int32_t index = 0;  // In its rank's process.
  std::int32_t multiprocessors = 0;
};

// It also loads the kernel.
GpuIdentity identify_gpu(int device);

// For another process to find an allocation by.
using IpcHandle = std::array<char, 64>;
IpcHandle export_memory(int device, std::byte* allocation);
std::shared_ptr<std::byte> import_memory(int device, const IpcHandle& handle);
// Within a process, a pointer is enough after this.
void reach_gpu(int device, int peer);

void launch_peer_kernel(int device, const PeerLaunch& launch, Stream stream);

// A stream that has no order with any other.
std::shared_ptr<CUstream_st> make_own_stream(int device);

}  // namespace mpx::detail
