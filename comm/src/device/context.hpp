#pragma once

#include <memory>

#include "device/watchdog.hpp"
#include "engine/call.hpp"
#include "peer/peers.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// A communicator's hold on its GPU. It orders each call's work after that of the calls before, on
// whichever streams those were, since all share the scratch.
class DeviceContext {
 public:
  // It makes the device the thread's current one.
  DeviceContext(int device, const Group& group, Counters& counters, Waits& waits,
                std::size_t window);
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

  // Collective. If the ranks of some host cannot be peers, it says why on all, and none are.
  [[nodiscard]] std::string connect_peers(Control& control, const Tuning& tuning,
                                          const Peers::Needs& needs);
  [[nodiscard]] Peers* peers() const { return peers_.get(); }

  // Calls work(report), which queues a call that writes its status there.
  template <class Work>
  Result queue(const Status* total, Stream stream, const Work& work) {
    const Open call = open(total, stream);
    work(call.report);
    return close(call, stream);
  }

  // For work of many kernels, which gather what they find in `status` between these two.
  void begin(StatusData* status, Stream stream);
  void end(const StatusData* status, const Report& report, Stream stream);

 private:
  struct Open {
    std::shared_ptr<DeviceStatus> result;
    DeviceStatus* total = nullptr;
    Report report = {};
  };

  Open open(const Status* total, Stream stream);
  Result close(const Open& call, Stream stream);

  std::unique_ptr<DeviceKernels> kernels_;
  Watchdog watchdog_;
  std::unique_ptr<Link> link_;
  std::unique_ptr<Sequence> calls_;
  std::unique_ptr<Peers> peers_;
};

}  // namespace mpx::detail
