#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "peer/gpu.hpp"
#include "shm/shared_file.hpp"

namespace mpx::detail {

// One allocation on each GPU of a host, which the kernels of all its ranks can reach: by CUDA IPC,
// or by plain pointers between the threads of a process.
//
// An allocation must outlive every peer's use of it, but a communicator's end waits for no peer. So
// unless all ranks have let go, it is kept until the process next makes or ends regions on its GPU.
class Regions {
 public:
  explicit Regions(DeviceKernels& kernels) : kernels_(kernels), device_(kernels.device()) {}
  Regions(const Regions&) = delete;
  Regions& operator=(const Regions&) = delete;
  // This rank's kernels must have finished.
  ~Regions();

  // Collective over all ranks, of which `gpus` has each one's. If it fails on any, it says why on
  // all. A rank that is alone on its host gets no region.
  [[nodiscard]] std::string connect(Control& control, std::span<const GpuIdentity> gpus,
                                    std::size_t bytes);

  // By local rank. They start as zeros.
  [[nodiscard]] std::byte* of(int member) const { return all_[member].get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  // Frees what earlier regions have left on the GPU, if their peers have let go by now.
  static void sweep(int device);

 private:
  struct Own;

  DeviceKernels& kernels_;
  int device_;
  std::size_t bytes_ = 0;
  std::shared_ptr<Own> own_;
  std::vector<std::shared_ptr<std::byte>> all_;
};

}  // namespace mpx::detail
