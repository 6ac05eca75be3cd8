// How long a communicator has waited, and the reports of waits that are long.
#pragma once

#include "diagnostics/history.hpp"
#include "engine/settings.hpp"

namespace mpx::detail {

class Waits {
 public:
  using Clock = std::chrono::steady_clock;

  Waits(const Group& group, const Settings& settings, History& history)
      : group_(group), settings_(settings), history_(history) {}

  [[nodiscard]] History& history() const { return history_; }
  [[nodiscard]] Clock::duration warn_after() const { return settings_.warn_after; }

  // Any thread may call these two.
  [[nodiscard]] Clock::duration total() const;
  void report(Memory where, const CallId& call, std::vector<int> late,
              Clock::duration waited) const;

  void reset() { word_ = 0; }

 private:
  friend class Wait;

  const Group& group_;
  const Settings& settings_;
  History& history_;
  // Twice the total. During a wait it is odd, and the wait's start has been subtracted from the
  // total, so that a reader adds the time.
  std::atomic<Clock::rep> word_ = 0;
  mutable std::atomic<Clock::rep> highest_ = 0;  // That total() has given.
};

// One wait of the thread that is in a call.
class Wait {
 public:
  using Clock = Waits::Clock;

  Wait(Waits& waits, Clock::time_point start)
      : waits_(waits),
        before_(waits.word_.load(std::memory_order_relaxed)),
        report_at_(waits.warn_after()) {
    waits_.word_.store(before_ - 2 * start.time_since_epoch().count() + 1,
                       std::memory_order_relaxed);
  }
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;
  ~Wait() { waits_.word_.store(before_ + 2 * waited_.count(), std::memory_order_relaxed); }

  // Says how long it has been so far, and returns whether a report is due.
  bool lasted(Clock::duration waited) {
    waited_ = waited;
    return waited >= report_at_;
  }
  void report(const std::vector<int>& late) {
    report_at_ = 2 * waited_;
    waits_.report(Memory::host, waits_.history().latest(), late, waited_);
  }
  // Before it throws.
  void give_up(std::span<const int> late) const {
    waits_.history().note_wait(Memory::host, waits_.history().latest().number, late, waited_);
  }

 private:
  Waits& waits_;
  Clock::rep before_;
  Clock::duration report_at_;
  Clock::duration waited_{};
};

}  // namespace mpx::detail
