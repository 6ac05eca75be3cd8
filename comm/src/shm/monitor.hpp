// What ends a wait before its deadline: an interrupt, or a local rank that has given up or is gone.
//
// The ranks of a host share a page. Its failure word names the first that gave up. Each rank also
// holds a lock on one byte of the page's file, which the kernel drops however the process ends, and
// counts the calls that it has finished. A rank without its lock is missed only in a call that it
// has not finished, so one may exit while the others complete the last call.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "handshake/control.hpp"
#include "mpx/error.hpp"
#include "shm/shared_file.hpp"

namespace mpx::detail {

class Monitor {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Monitor(const Group& group) : group_(group) {}

  // Collective. If any rank cannot map its host's page, all return the reason. Without the page, a
  // rank sees only its own failures.
  [[nodiscard]] std::string connect(Control& control);

  // Throws if some rank has given up.
  void check() const {
    if (const std::uint64_t word = failure_->load(std::memory_order_acquire)) throw error_of(word);
  }
  // Also throws if a rank of this host is gone. An exiting process may close its sockets before it
  // drops its lock, so the rank `lost`, whose connection broke, counts as unlocked.
  void look_now(int lost) {
    if (entries_ != nullptr) look_for_the_missing(lost);
    check();
  }
  void finish_call() {
    next_look_ = {};
    own_->store(++finished_, std::memory_order_release);
  }

  // For each pause of a wait. Throws if it is interrupted, and returns true if some rank has given
  // up or is gone. In the first kLookEvery of a call, it only reads the failure word.
  [[nodiscard]] bool must_stop(Clock::time_point now);
  // Throws why the wait for these ranks has ended, which may be the deadline.
  [[noreturn]] void throw_late(std::vector<int> late) const;

  // Tells the other ranks of this host to stop waiting. Any thread may call it.
  void give_up(ErrorCode code) { blame(group_.rank, static_cast<std::uint64_t>(code)); }
  // For a failure that all ranks learn of anyway. They will not report this rank as gone.
  void leave() { *own_ = ~std::uint64_t{0}; }

 private:
  // The page has one for each rank, and a last whose first word is the failure word.
  struct alignas(kApart) Entry {
    Counter finished;
    Counter has_lock;
  };

  void blame(int rank, std::uint64_t cause);
  void look_for_the_missing(int lost = -1);
  [[nodiscard]] Error error_of(std::uint64_t failure) const;

  const Group& group_;
  SharedFile file_;
  Entry* entries_ = nullptr;
  Counter unshared_finished_ = 0;
  Counter unshared_failure_ = 0;
  Counter* own_ = &unshared_finished_;
  Counter* failure_ = &unshared_failure_;
  std::uint64_t finished_ = 0;
  Clock::time_point next_look_;
};

}  // namespace mpx::detail
