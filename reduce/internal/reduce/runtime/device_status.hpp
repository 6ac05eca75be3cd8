// Flags that lie on a device until someone asks for them.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "mpx/error.hpp"
#include "mpx/result.hpp"
#include "reduce/device_kernels.hpp"

namespace mpx::detail {

// Why a communicator's work on a device has failed. Any thread may call it.
class Alarm {
 public:
  // Only the first counts.
  void raise(const Error& error);
  [[nodiscard]] bool raised() const { return raised_.load(std::memory_order_acquire); }
  // These require raised(). report() hands the error to one caller, and later calls get `aborted`.
  [[nodiscard]] const Error& error() const { return *error_; }
  Error report();
  [[nodiscard]] bool reported() const { return reported_; }

  // What a status that is marked as failed means, if nothing else was raised.
  static Error peer_failure(std::uint64_t failed);

 private:
  std::once_flag once_;
  std::optional<Error> error_;
  std::atomic<bool> raised_ = false;
  std::atomic<bool> reported_ = false;
};

// One StatusData on a device, from a pool that lives as long as the process.
class DeviceStatus {
 public:
  // One that nobody holds, and whose use on `stream` waits for no other stream. Its contents are
  // unspecified. It allocates only if more are held than ever before.
  static std::shared_ptr<DeviceStatus> take(DeviceKernels& kernels, Stream stream);
  // What a Result holds if its call was captured. Anything may be written to it.
  static std::shared_ptr<DeviceStatus> unreadable(DeviceKernels& kernels);

  DeviceStatus(DeviceKernels& kernels, StatusData* data, bool readable);

  [[nodiscard]] int device() const { return device_; }

  // For the input of a call that names this status.
  [[nodiscard]] const StatusData* data() const { return data_; }
  // Work on the data lies between these two.
  StatusData* enter(DeviceKernels& kernels, Stream stream);
  void leave(DeviceKernels& kernels, Stream stream);
  // The data may be marked as failed for this reason.
  void listen_to(const std::shared_ptr<Alarm>& alarm);

  [[nodiscard]] bool ready() const;
  // Waits. Throws an Error if the data is marked as failed.
  StatusData read();

 private:
  class Pool;
  void check_readable() const;

  int device_;
  StatusData* data_;
  bool readable_;
  std::unique_ptr<Sequence> sequence_;

  std::mutex mutex_;
  std::optional<Stream> last_stream_;
  bool captured_ = false;  // A graph may write it at any time, so it is never cached or reused.
  std::optional<StatusData> cached_;
  std::vector<std::shared_ptr<Alarm>> alarms_;
};

struct StatusState {
  StatusData host;
  std::vector<std::shared_ptr<Pending>> pending;  // Asynchronous calls, not yet in `host`.
  std::shared_ptr<DeviceStatus> device;
};

struct StatusAccess {
  // All parts together. It waits for them.
  static StatusData read(const Status& status);

  static void add(const Status& status, const StatusData& found);
  static void add(const Status& status, std::shared_ptr<Pending> call);

  // Throws an Error unless a call on this device and stream may name the status.
  static void check(const Status& status, const DeviceKernels& kernels, Stream stream);
  static std::shared_ptr<DeviceStatus> on_device(const Status& status) {
    return status.state_->device;
  }
  // One whose part on the device is unspecified, for a kernel that writes all of it.
  static Status unwritten(DeviceKernels& kernels, Stream stream);
  // Its part on the device, which is made if there is none.
  static DeviceStatus& attach(const Status& status, DeviceKernels& kernels, Stream stream);
  static void add(const Status& status, DeviceKernels& kernels, const StatusData* found,
                  Stream stream);
};

}  // namespace mpx::detail
