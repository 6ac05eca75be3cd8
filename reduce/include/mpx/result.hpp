#pragma once

#include <memory>

#include "mpx/buffer.hpp"
#include "mpx/device.hpp"
#include "mpx/export.hpp"

namespace mpx {

namespace detail {
class DeviceStatus;
class Pending;
struct ResultAccess;
struct StatusAccess;
struct StatusState;
}  // namespace detail

/// The outcome of one call. Later calls never change it. A call on host memory has finished when
/// it returns, unless it is asynchronous. A call on device memory has only been queued, and its
/// flag stays on the device until it is asked for. Any thread may wait for a Result.
///
/// A call captured in a CUDA graph may be replayed many times, so querying its Result throws an
/// Error. Give such a call a Status.
class MPX_EXPORT Result {
 public:
  Result() = default;
  explicit Result(bool found_inf) : found_inf_(found_inf) {}

  /// Whether wait() would return or throw at once.
  [[nodiscard]] bool ready() const;

  /// Returns once the call has finished. Throws an Error if it failed after it had returned.
  void wait() const;

  /// Waits, then says whether an input was inf or NaN or an operation overflowed. After a
  /// collective it is the same on every rank.
  [[nodiscard]] bool found_inf() const;

 private:
  friend struct detail::ResultAccess;
  bool found_inf_ = false;
  std::shared_ptr<detail::Pending> pending_;
  std::shared_ptr<detail::DeviceStatus> queued_;
};

/// A found-inf flag that the caller owns. Each call whose options name it adds its own flag, so
/// one Status covers all the buckets of a step. Copies share the flag. It serves host memory and
/// one device, on any streams. One thread at a time may use it.
class MPX_EXPORT Status {
 public:
  Status();
  /// Allocates the flag on `device` now, as graph capture requires. Each replay of a captured call
  /// then adds to it. A GPU needs an explicit index, as in Communicator::device().
  explicit Status(const Device& device);
  Status(const Status&) = default;  // There is no move, so a Status is never empty.
  Status& operator=(const Status&) = default;

  /// Waits for the calls since the last reset(), and says whether any raised the flag. Throws an
  /// Error if one failed after it had returned.
  [[nodiscard]] bool found_inf() const;

  /// Clears the flag without waiting. On a device this is queued on `stream`, after the calls so
  /// far.
  void reset(Stream stream = {});

 private:
  friend struct detail::StatusAccess;
  std::shared_ptr<detail::StatusState> state_;
};

/// For calls that are not collective.
struct LocalOptions {
  Stream stream = {};
  /// If set, the call's flag is added to it.
  Status* status = nullptr;
};

}  // namespace mpx
