// What a test can ask of the simulated machine, and do to it. "This device" is the thread's current
// one.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string>

namespace mpx::sim {

struct Counts {
  long calls = 0;  // Those that need a context.
  long launches = 0;
  long groups = 0;      // Of NCCL.
  long overlapped = 0;  // Kernels that ran although a group queued before them had not finished.
  long waits = 0;       // Calls that wait for a kernel which nothing had waited for yet.
  long allocations =
      0;  // Of memory, of an NCCL connection, or of a kernel's code at its first launch.
  long bytes_to_peers = 0;   // That kernels have stored.
  long bytes_allocated = 0;  // Whether or not they have been freed since.
  long bytes_held = 0;
  std::uint64_t nccl_peers = 0;  // A bit for each rank that NCCL has sent to or received from.
};
// Of this device so far, but `nccl_peers` only since the last call.
Counts counts();

enum class PeerAccess : std::uint8_t { works, refused, loses_data, loses_signals };

struct Hardware {
  int driver_version = CUDART_VERSION;  // 0 for none.
  int devices = 256;
  bool has_kernel_images = true;
  int nccl_version = 22809;
  int multiprocessors = 8;
  PeerAccess peer_access = PeerAccess::works;
};
void set_hardware(const Hardware& hardware);

// On this device, the call of this CUDA or NCCL function after the next `skip` returns `code`.
void fail_call(const std::string& function, int code, int skip = 0);

// From now on, this device's kernels are counted but do nothing.
void skip_kernels(bool skip);

// NCCL's communicators on this device make no more progress, and report `code` when they are
// polled.
void break_network(int code);

// Work that is queued on `stream` from now on does not start while the gate lives.
std::shared_ptr<void> hold(cudaStream_t stream);

// The same from the NCCL group after the next `skip` on this device, in the middle of a call.
std::shared_ptr<void> hold_group(int skip);

}  // namespace mpx::sim
