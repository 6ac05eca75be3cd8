// What a test can ask of the simulated machine, and do to it. "This device" is the thread's current
// one.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <memory>
#include <string>

namespace mpx::sim {

struct Counts {
  long calls = 0;  // Those that need a context.
  long launches = 0;
  long groups = 0;      // Of NCCL.
  long overlapped = 0;  // Kernels that ran although a group queued before them had not finished.
  long waits = 0;       // Calls that blocked until kernels had run.
  long allocations =
      0;  // Of memory, of an NCCL connection, or of a kernel's code at its first launch.
};
// Of this device so far.
Counts counts();

struct Hardware {
  int driver_version = CUDART_VERSION;  // 0 for none.
  int devices = 64;
  bool has_kernel_images = true;
  int nccl_version = 22809;
};
void set_hardware(const Hardware& hardware);

// On this device, the call of this CUDA or NCCL function after the next `skip` returns `code`.
void fail_call(const std::string& function, int code, int skip = 0);

// NCCL's communicators on this device make no more progress, and report `code` when they are
// polled.
void break_network(int code);

// Work that is queued on `stream` from now on does not start while the gate lives.
std::shared_ptr<void> hold(cudaStream_t stream);

// The same from the NCCL group after the next `skip` on this device, in the middle of a call.
std::shared_ptr<void> hold_group(int skip);

}  // namespace mpx::sim
