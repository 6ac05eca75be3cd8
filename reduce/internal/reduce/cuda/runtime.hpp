// CUDA's runtime, with exceptions and ownership.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <optional>

#include "reduce/device_kernels.hpp"

namespace mpx::detail::gpu {

[[noreturn]] void throw_cuda_error(cudaError_t result, const char* function);

// Throws an Error with the code `device`, or `system` if memory has run out.
inline void check(cudaError_t result, const char* function) {
  if (result != cudaSuccess) throw_cuda_error(result, function);
}

inline cudaStream_t handle_of(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// Makes a device current for its lifetime. On a thread with no context, any CUDA call would create
// one on device 0, which takes hundreds of MiB there. Restoring device 0 would too, so such a
// thread keeps the new device.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  std::optional<int> before_;
};

// For its lifetime, this thread may allocate and poll while some stream is being captured.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// For a destructor, which may run during a capture or after CUDA has shut down.
void release_on(int device, const std::function<void()>& release) noexcept;

struct Destroy {
  int device = 0;

  void operator()(cudaEvent_t event) const {
    release_on(device, [&] { cudaEventDestroy(event); });
  }
  void operator()(cudaStream_t stream) const {
    release_on(device, [&] { cudaStreamDestroy(stream); });
  }
};
using OwnedEvent = std::unique_ptr<CUevent_st, Destroy>;
using OwnedStream = std::unique_ptr<CUstream_st, Destroy>;

// These are on the current device. The stream has no order with the default one, and its kernels
// start ahead of those of ordinary streams.
OwnedEvent make_event(unsigned flags = cudaEventDisableTiming);
OwnedStream make_stream();

std::unique_ptr<Sequence> make_sequence(int device);
std::unique_ptr<Timestamp> make_timestamp(int device);

// Which capture a stream is in, or 0.
unsigned long long capture_id(Stream stream);

}  // namespace mpx::detail::gpu
