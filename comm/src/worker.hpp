#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "reduce/pending.hpp"

namespace mpx::detail {

// Runs tasks in order on one thread, which it starts when it first needs it.
class Worker {
 public:
  // It returns a flag, or throws.
  using Task = std::function<bool()>;

  Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // Finishes the tasks first.
  ~Worker();

  // Without `background` the task runs at once, on this thread.
  std::shared_ptr<Pending> push(Task task, bool background);

  // Returns once all tasks have finished, or at once inside a task.
  void drain() const {
    if (queue_) wait_until_idle();
  }

  // The error of a task whose outcome was dropped unseen. Each is given once, and none to a task.
  std::optional<std::string> take_lost_error() { return queue_ ? find_lost_error() : std::nullopt; }

 private:
  struct Queue;
  void wait_until_idle() const;
  std::optional<std::string> find_lost_error();

  std::unique_ptr<Queue> queue_;
};

// The exception being handled, as an Error. Any other comes from a transport or from memory.
Error current_error();

}  // namespace mpx::detail
