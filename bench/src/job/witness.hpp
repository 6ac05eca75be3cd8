// Finds out which ranks have stopped when a run fails, and records that.
//
// Each rank has a thread for this, since the main one may be stuck in MPI. A rank that fails, gets
// a signal or passes a deadline leads a roll call, unless another already does: it asks every rank
// over UDP whether it is alive, which also interrupts their waits. It then sends everyone a verdict
// that lists the stopped ranks, and the lowest surviving rank writes the results.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "job/mailbox.hpp"
#include "job/results.hpp"

namespace mpx::bench {

class Witness {
 public:
  using Clock = std::chrono::steady_clock;

  // Collective. A process has one at a time, which takes over the signals that would end it.
  explicit Witness(Results& results);
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  ~Witness();

  [[nodiscard]] Results& results() const { return results_; }
  [[nodiscard]] const Mailbox& mailbox() const { return mailbox_; }
  // Whether the roll has been called, or is about to be, so that no wait should go on.
  [[nodiscard]] static bool is_called();
  // For a call that cannot be interrupted. The thread ends the process after the deadline.
  void expect_return_by(Clock::time_point deadline) { deadline_ = deadline; }
  void has_returned() { deadline_ = kNever; }

  // Reports this rank's failure and waits for the verdict. Returns whether the run could continue
  // without the stopped ranks. After a timeout, a rank that is alive but not waiting counts as
  // stopped. The caller must then call end() or go_on().
  bool give_up(const std::string& reason, bool timed_out);
  [[noreturn]] void end();
  void go_on();
  // The stopped ranks that the run has continued without.
  [[nodiscard]] std::set<int> left_out() const;

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();
  enum class Answer : std::uint8_t { none, busy, waiting };

  // The state of one roll call.
  struct Roll {
    std::string reason;  // This rank's own, if it has one.
    bool timed_out = false;
    bool gave_up = false;
    bool is_taken = false;  // By the main thread.
    std::optional<Clock::time_point> heard;
    std::vector<Answer> answers;  // By rank, if this one leads.
    Clock::time_point called;
    Clock::time_point next_call;
    Json verdict;
  };

  void serve();
  void handle(const Json& message);
  void lead(Clock::time_point now);
  void hear();
  [[nodiscard]] Answer own_answer() const;
  [[nodiscard]] std::set<int> stopped() const;
  void record();

  Results& results_;
  Mailbox mailbox_;
  std::atomic<Clock::time_point> deadline_ = kNever;
  mutable std::mutex mutex_;
  std::condition_variable decided_;
  bool closing_ = false;
  std::set<int> left_out_;  // Its size tells one roll from the next.
  Roll roll_;
  std::thread thread_;
};

}  // namespace mpx::bench
