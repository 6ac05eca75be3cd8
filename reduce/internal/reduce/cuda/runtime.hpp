// CUDA's runtime, with exceptions and ownership.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "mpx/buffer.hpp"

namespace mpx::detail::gpu {

[[noreturn]] void throw_cuda_error(cudaError_t result, const char* function);

// Throws an Error with the code `device`.
inline void check(cudaError_t result, const char* function) {
  if (result != cudaSuccess) throw_cuda_error(result, function);
}

inline cudaStream_t handle_of(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// Makes a device current for its lifetime.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int device_;
  int before_ = 0;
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

struct Destroy {
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
};
using OwnedEvent = std::unique_ptr<CUevent_st, Destroy>;
using OwnedStream = std::unique_ptr<CUstream_st, Destroy>;

// These are on the current device. The stream has no order with the default one, and its kernels
// start ahead of those of ordinary streams.
OwnedEvent make_event(unsigned flags = cudaEventDisableTiming);
OwnedStream make_stream();

// Which capture a stream is in, or 0.
unsigned long long capture_id(Stream stream);

}  // namespace mpx::detail::gpu
