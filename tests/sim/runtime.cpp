// The runtime's devices, memory, streams and launches.
#include <cuda.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <utility>

#include "sim/fault.hpp"
#include "sim/graphs.hpp"
#include "sim/memory.hpp"
#include "sim/residents.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

using namespace mpx::sim;

namespace {

constexpr std::size_t kDeviceBytes = std::size_t{16} << 30;

cudaError_t driver_state() {
  const Hardware& hardware = machine().hardware;
  if (hardware.driver_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  return hardware.devices == 0 ? cudaErrorNoDevice : cudaSuccess;
}

void add_work(CUstream_st& stream, const std::function<void()>& work) {
  submit(stream, [work](Queue& queue) {
    queue.add([work] {
      work();
      return true;
    });
  });
}

cudaError_t wait_for_device(Entry& entry) {
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  std::vector<Mark> ends;
  for (const std::weak_ptr<Queue>& queue : current().queues) {
    if (!queue.expired()) ends.push_back(queue.lock()->end());
  }
  for (const Mark& end : ends) entry.block_until(end);
  return cudaSuccess;
}

CUresult get_current_context(CUcontext* context) {
  *context = has_context() ? reinterpret_cast<CUcontext>(&machine()) : nullptr;
  return CUDA_SUCCESS;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the driver fixes the signature.
CUresult get_pointer_attributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr address) {
  const Entry entry(Entry::no_context);
  int device = 0;
  const bool known = find_owner(std::bit_cast<const void*>(address), device);
  for (unsigned i = 0; i < count; ++i) {
    int& value = *static_cast<int*>(values[i]) = 0;
    if (known && names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) value = device;
    if (known && names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      value = device == kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  }
  return CUDA_SUCCESS;
}

}  // namespace

namespace mpx::sim {

cudaError_t launch(const cudaLaunchConfig_t& config, const void* function,
                   std::function<void()> thread) {
  const Entry entry("cudaLaunchKernelEx");
  if (entry.failure() != 0) return static_cast<cudaError_t>(entry.failure());
  CUstream_st& stream = stream_of(config.stream);
  if (stream.queue->device != current_index()) return cudaErrorInvalidResourceHandle;
  if (config.gridDim.x == 0 || config.gridDim.x > INT32_MAX) return cudaErrorInvalidConfiguration;
  Device& device = current();
  ++device.counts.launches;
  if (device.loaded_kernels.insert(function).second) ++device.counts.allocations;
  if (device.skips_kernels) thread = [] {};
  const auto grid = std::make_shared<const Grid>(
      Grid{std::move(thread), device.skips_kernels ? dim3(1) : config.gridDim, config.blockDim.x,
           current_index(), machine().hardware.peer_access, &device.counts.bytes_to_peers});
  const bool resident = machine().resident_kernels.contains(function);
  if (resident && std::cmp_greater(grid->size(), machine().hardware.multiprocessors))
    fault("blocks that wait are more than the device holds at once");
  submit(stream, [&device, grid, resident](Queue& queue) {
    std::erase_if(device.groups, [](const Mark& group) { return group.reached(); });
    const Mark group = device.groups.empty() ? Mark() : device.groups.back();
    queue.kernels.push_back(queue.end().position + 1);
    if (resident) return enqueue_resident(queue, grid);
    queue.add([=, &device] {
      if (!group.reached()) ++device.counts.overlapped;
      run_grid(*grid);
      return true;
    });
  });
  return cudaSuccess;
}

}  // namespace mpx::sim

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  return (text = "simulated CUDA error " + std::to_string(error)).c_str();
}

cudaError_t cudaDriverGetVersion(int* version) {
  const Entry entry(Entry::no_context);
  *version = machine().hardware.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const Entry entry(Entry::no_context);
  if (driver_state() == cudaSuccess) *count = machine().hardware.devices;
  return driver_state();
}

cudaError_t cudaGetDevice(int* device) {
  const Entry entry(Entry::no_context);
  *device = current_index();
  return driver_state();
}

cudaError_t cudaSetDevice(int device) {
  const Entry entry(Entry::no_context);
  if (driver_state() != cudaSuccess) return driver_state();
  if (device < 0 || device >= machine().hardware.devices) return cudaErrorInvalidDevice;
  current_index() = device;
  has_context() = true;
  ++current().counts.calls;
  return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** found, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* /*result*/) {
#endif
  *found = nullptr;
  if (std::string_view(name) == "cuCtxGetCurrent")
    *found = reinterpret_cast<void*>(get_current_context);
  if (std::string_view(name) == "cuPointerGetAttributes")
    *found = reinterpret_cast<void*>(get_pointer_attributes);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const Entry entry(Entry::no_context);
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "simulated GPU");
  properties->major = 9;
  properties->multiProcessorCount = machine().hardware.multiprocessors;
  std::memcpy(&properties->uuid, &device, sizeof device);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* function) {
  const Entry entry;
  if (!machine().hardware.has_kernel_images) return cudaErrorNoKernelImageForDevice;
  current().loaded_kernels.insert(function);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int /*threads*/, std::size_t /*shared*/) {
  const Entry entry;
  machine().resident_kernels.insert(function);
  *blocks = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Entry entry;
  return wait_for_device(entry);
}

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  const Entry entry("cudaMalloc");
  if (entry.failure() != 0) return static_cast<cudaError_t>(entry.failure());
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  ++current().counts.allocations;
  *address = bytes <= kDeviceBytes ? allocate(bytes, current_index()) : nullptr;
  if (*address == nullptr) return cudaErrorMemoryAllocation;
  current().counts.bytes_allocated += static_cast<long>(bytes);
  current().counts.bytes_held += static_cast<long>(bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  Entry entry;
  const cudaError_t result = wait_for_device(entry);
  if (result != cudaSuccess || address == nullptr) return result;
  int device = 0;
  if (!find_owner(address, device) && free_managed(address)) return result;
  machine().devices[device].counts.bytes_held -= static_cast<long>(size_of(address));
  withdraw_export(address);
  release(address);
  return result;
}

cudaError_t cudaMemsetAsync(void* address, int value, std::size_t bytes, cudaStream_t stream) {
  const Entry entry;
  add_work(stream_of(stream), [=] { fill(address, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Entry entry;
  if (kind == cudaMemcpyDefault || kind == cudaMemcpyHostToHost)
    fault("a copy must name its direction");
  add_work(stream_of(stream), [=] {
    std::memcpy(kind == cudaMemcpyDeviceToHost ? to : bytes_of(to, bytes),
                kind == cudaMemcpyHostToDevice ? from : bytes_of(from, bytes), bytes);
  });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* /*lowest*/, int* highest) {
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  const Entry entry;
  if (flags != cudaStreamNonBlocking)
    fault("streams that follow the default one are not simulated");
  *stream = new CUstream_st{make_queue(current_index())};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Entry entry;
  // Its work is still to be done, so the queue keeps itself until then.
  if (!stream->queue->operations.empty())
    stream->queue->add([kept = stream->queue] { return true; });
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Entry entry;
  CUstream_st& stream = stream_of(handle);
  if (breaks_capture() || stream.capture) return cudaErrorStreamCaptureUnsupported;
  entry.block_until(stream.queue->end());
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
