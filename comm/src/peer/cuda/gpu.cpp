#include "peer/gpu.hpp"

#include <bit>

#include "peer/cuda/kernel.hpp"
#include "reduce/cuda/runtime.hpp"

namespace mpx::detail {

GpuIdentity identify_gpu(int device) {
  const gpu::OnDevice on(device);
  gpu::peer_kernel().load();
  int resident = 0;
  gpu::check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, gpu::peer_kernel().function,
                                                           gpu::kThreads, 0),
             "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  cudaDeviceProp properties{};
  gpu::check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  return {std::bit_cast<std::array<char, 16>>(properties.uuid), device,
          resident > 0 ? properties.multiProcessorCount : 0};
}

IpcHandle export_memory(int device, std::byte* allocation) {
  const gpu::OnDevice on(device);
  cudaIpcMemHandle_t handle{};
  gpu::check(cudaIpcGetMemHandle(&handle, allocation), "cudaIpcGetMemHandle");
  return std::bit_cast<IpcHandle>(handle);
}

std::shared_ptr<std::byte> import_memory(int device, const IpcHandle& handle) {
  const gpu::OnDevice on(device);
  void* memory = nullptr;
  gpu::check(cudaIpcOpenMemHandle(&memory, std::bit_cast<cudaIpcMemHandle_t>(handle),
                                  cudaIpcMemLazyEnablePeerAccess),
             "cudaIpcOpenMemHandle");
  return {static_cast<std::byte*>(memory), [device](std::byte* start) {
            gpu::release_on(device, [&] { cudaIpcCloseMemHandle(start); });
          }};
}

void reach_gpu(int device, int peer) {
  if (peer == device) return;
  const gpu::OnDevice on(device);
  const cudaError_t result = cudaDeviceEnablePeerAccess(peer, 0);
  if (result != cudaErrorPeerAccessAlreadyEnabled) gpu::check(result, "cudaDeviceEnablePeerAccess");
}

void launch_peer_kernel(int device, const PeerLaunch& launch, Stream stream) {
  const gpu::OnDevice on(device);
  gpu::peer_kernel().launch(&launch, launch.blocks(), stream);
}

std::shared_ptr<CUstream_st> make_own_stream(int device) {
  const gpu::OnDevice on(device);
  return gpu::make_stream();
}

}  // namespace mpx::detail
