#pragma once

#include <memory>

#include "device/watchdog.hpp"
#include "engine/call.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// A communicator's hold on its GPU. Each call's work lies between begin() and end(), which order it
// after the calls before, on whichever streams those were, since all share the scratch.
class DeviceContext {
 public:
  // Takes the device that `wanted` means for this rank, and makes it the thread's current one.
  DeviceContext(const Device& wanted, const Group& group, Counters& counters, std::size_t window);
  DeviceContext(const DeviceContext&) = delete;
  DeviceContext& operator=(const DeviceContext&) = delete;
  // Waits for the calls that are queued.
  ~DeviceContext();

  [[nodiscard]] Device device() const { return Device::cuda(kernels_->device()); }
  [[nodiscard]] Link& link() const { return *link_; }
  [[nodiscard]] Watchdog& watchdog() { return watchdog_; }

  // Throws an Error if the work of an earlier call has failed.
  void check_working();
  // Throws an Error if the call's buffers, stream or status are not on this device.
  void check_arguments(const Call& call) const;

  // `status` is the one that all calls use.
  void begin(StatusData* status, Stream stream);
  Result end(const StatusData* status, const Status* total, Stream stream);

 private:
  std::unique_ptr<DeviceKernels> kernels_;
  Watchdog watchdog_;
  std::unique_ptr<Link> link_;
  std::unique_ptr<Sequence> calls_;
};

}  // namespace mpx::detail
