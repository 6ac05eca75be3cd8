#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "mpx/error.hpp"
#include "mpx/result.hpp"

namespace mpx::detail {

// The outcome of work on another thread. That thread calls finish() or fail(), once.
class Pending {
 public:
  void finish(bool found_inf);
  void fail(const Error& error);

  // Whether there is nothing to wait for. In a forked child, the work counts as failed.
  [[nodiscard]] bool ready();
  // Throws an Error if it is interrupted. The work then goes on.
  void wait();
  // The same, but nothing interrupts it.
  void join();
  // It needs ready().
  [[nodiscard]] const std::optional<Error>& error() const { return error_; }
  // Waits, and returns the flag or throws the error.
  bool get();

  // Whether an error has reached the caller, or will by another way.
  [[nodiscard]] bool reported() const { return reported_; }
  void mark_reported() { reported_ = true; }

 private:
  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<bool> done_ = false;
  std::atomic<bool> reported_ = false;
  bool found_inf_ = false;
  std::optional<Error> error_;
};

struct ResultAccess {
  static Result of(std::shared_ptr<Pending> pending) {
    Result result;
    result.pending_ = std::move(pending);
    return result;
  }
  static Result of(std::shared_ptr<DeviceStatus> queued) {
    Result result;
    result.queued_ = std::move(queued);
    return result;
  }
};

}  // namespace mpx::detail
