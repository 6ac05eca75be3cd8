#include "reduce/cuda/runtime.hpp"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <string>

#include "mpx/error.hpp"
#include "reduce/arguments.hpp"
#include "reduce/cuda/launch.hpp"

namespace mpx {
namespace {

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string cause_of(cudaError_t result) {
  if (result == cudaErrorNoDevice) return "the driver sees none; check CUDA_VISIBLE_DEVICES";
  if (result != cudaErrorInsufficientDriver) return cudaGetErrorString(result);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "there is no NVIDIA driver (libcuda.so.1 cannot be loaded)";
  return "the NVIDIA driver supports CUDA " + version_text(driver) + ", but mpx was built with " +
         version_text(CUDART_VERSION);
}

// Looks up a function of the driver, which is not linked. Unlike the runtime's calls, the two used
// here create no context.
template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t result =
      cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
#else
  const cudaError_t result = cudaGetDriverEntryPoint(name, &found, cudaEnableDefault);
#endif
  detail::gpu::check(result, name);
  if (found == nullptr) throw Error(ErrorCode::device, std::string("the driver has no ") + name);
  return reinterpret_cast<Function*>(found);
}

struct Allocation {
  unsigned type = 0;  // A CUmemorytype, or 0 if the driver does not know the address.
  unsigned managed = 0;
  int device = 0;
};

Allocation allocation_at(const void* data) {
  static const auto get =
      driver_function<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes");
  Allocation found;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, names.size()> values = {&found.type, &found.managed, &found.device};
  const CUresult result =
      get(names.size(), names.data(), values.data(), reinterpret_cast<CUdeviceptr>(data));
  // The runtime's codes are the driver's.
  detail::gpu::check(static_cast<cudaError_t>(result), "cuPointerGetAttributes");
  return found;
}

}  // namespace

int cuda_device_count() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess && count > 0) return count;
  throw Error(ErrorCode::device, "no GPU can be used: " +
                                     cause_of(result == cudaSuccess ? cudaErrorNoDevice : result));
}

namespace detail {

void select_device(int device) { gpu::check(cudaSetDevice(device), "cudaSetDevice"); }

bool thread_has_context() {
  static const auto get_current = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get_current(&context) != CUDA_SUCCESS || context != nullptr;
}

int current_device() {
  int device = 0;
  const cudaError_t result = cudaGetDevice(&device);
  if (result != cudaSuccess) cuda_device_count();  // It throws a clearer message.
  gpu::check(result, "cudaGetDevice");
  return device;
}

int device_holding(const void* data, std::string_view role, Stream stream, int otherwise) {
  const Allocation allocation = allocation_at(data);
  if (allocation.managed != 0) return otherwise;
  if (allocation.type == CU_MEMORYTYPE_DEVICE) return allocation.device;
  // What a graph allocates for itself is not mapped until it runs.
  if (gpu::capture_id(stream) != 0 && !host_can_read(data)) return otherwise;
  reject(std::string(role) + " is passed as device memory, but " +
         (allocation.type == CU_MEMORYTYPE_HOST ? "it is pinned host memory"
                                                : "it is host memory, or has been freed"));
}

namespace gpu {

void throw_cuda_error(cudaError_t result, const char* function) {
  throw Error(result == cudaErrorMemoryAllocation ? ErrorCode::system : ErrorCode::device,
              std::string(function) + ": " + cudaGetErrorString(result));
}

OnDevice::OnDevice(int device) {
  const int current = current_device();
  if (current == device) return;
  // Only device 0 can be current without having been chosen.
  if (current != 0 || thread_has_context()) before_ = current;
  select_device(device);
}

OnDevice::~OnDevice() {
  if (before_) cudaSetDevice(*before_);
}

void release_on(int device, const std::function<void()>& release) noexcept {
  try {
    const OnDevice on(device);
    const BesideCapture beside;
    release();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down and freed it.
  }
}

OwnedEvent make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags");
  return {event, Destroy{current_device()}};
}

OwnedStream make_stream() {
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
        "cudaStreamCreateWithPriority");
  return {stream, Destroy{current_device()}};
}

unsigned long long capture_id(Stream stream) {
  if (stream.handle == nullptr) return 0;  // The legacy stream is never captured.
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(handle_of(stream), &status, &id), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

void Kernel::launch(const void* parameter, std::uint64_t tiles, Stream stream, unsigned threads,
                    unsigned most_blocks) const {
  if (tiles == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min<std::uint64_t>(tiles, most_blocks)));
  config.blockDim = dim3(threads);
  config.stream = handle_of(stream);
  check(start(function, config, parameter), "cudaLaunchKernelEx");
}

void Kernel::load() const {
  cudaFuncAttributes attributes{};
  const cudaError_t result = cudaFuncGetAttributes(&attributes, function);
  if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction) {
    throw Error(ErrorCode::device,
                "this build of mpx has no kernels for this GPU; it needs compute capability 8.0 or "
                "more, and a match in CMAKE_CUDA_ARCHITECTURES");
  }
  check(result, "cudaFuncGetAttributes");
}

}  // namespace gpu
}  // namespace detail
}  // namespace mpx
