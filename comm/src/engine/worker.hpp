#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "reduce/runtime/pending.hpp"

namespace mpx::detail {

// Runs tasks in order on one thread, which it starts when it first needs it. Until then, nothing
// here takes a lock.
class Worker {
 public:
  // It returns a flag, or throws.
  using Task = std::function<bool()>;

  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // Finishes the tasks first.
  ~Worker();

  // Without `background` the task runs at once, on this thread. One thread at a time may call it.
  std::shared_ptr<Pending> push(Task task, bool background);

  // Whether this thread is running one of the tasks.
  [[nodiscard]] bool in_task() const { return used_ && is_current(); }

  // Any thread may ask.
  [[nodiscard]] std::uint64_t pushed() const { return pushed_; }
  // True once in each task, and never outside one.
  [[nodiscard]] bool is_first_in_task() { return in_task() && std::exchange(fresh_, false); }

  // Waits for all tasks, unless it is inside one. Returns false if it is interrupted first.
  [[nodiscard]] bool drain() { return !used_ || wait_until_idle(); }
  // The same, but nothing interrupts it.
  void join();

  // The error of a task whose result was dropped without being checked. Each error is returned
  // once, and never inside a task.
  std::optional<std::string> take_lost_error() { return used_ ? find_lost_error() : std::nullopt; }

 private:
  struct Entry {
    Task task;
    std::shared_ptr<Pending> outcome;
  };

  [[nodiscard]] bool is_current() const;
  bool start();
  void serve();
  void run(const Entry& entry);
  bool wait_until_idle();
  std::optional<std::string> find_lost_error();

  std::atomic<bool> used_ = false;
  std::atomic<std::uint64_t> pushed_ = 0;
  bool fresh_ = false;
  std::mutex mutex_;
  std::condition_variable filled_;
  std::condition_variable emptied_;
  std::deque<Entry> entries_;  // The first may be running.
  std::vector<std::shared_ptr<Pending>> failed_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mpx::detail
