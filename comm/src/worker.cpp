#include "worker.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace mpx::detail {
namespace {

// The queue whose task this thread is in.
thread_local const void* current_queue = nullptr;

}  // namespace

struct Worker::Queue {
  struct Entry {
    Task task;
    std::shared_ptr<Pending> outcome;
  };

  void run(const Entry& entry) {
    const void* const outer = std::exchange(current_queue, this);
    try {
      const bool found_inf = entry.task();
      entry.outcome->finish(found_inf);
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex);
      failed.push_back(entry.outcome);
      entry.outcome->fail(current_error());
    }
    current_queue = outer;
  }

  void serve() {
    pthread_setname_np(pthread_self(), "mpx-worker");
    std::unique_lock lock(mutex);
    while (true) {
      filled.wait(lock, [&] { return !entries.empty() || stopping; });
      if (entries.empty()) return;
      {  // What the task holds is released before anyone is told that the queue is empty.
        const Entry entry = std::move(entries.front());
        lock.unlock();
        run(entry);
      }
      lock.lock();
      entries.pop_front();
      if (entries.empty()) emptied.notify_all();
    }
  }

  bool start() {
    try {
      if (!thread.joinable()) thread = std::thread([this] { serve(); });
    } catch (const std::system_error&) {
      return false;
    }
    return true;
  }

  std::mutex mutex;
  std::condition_variable filled;
  std::condition_variable emptied;
  std::deque<Entry> entries;  // The first may be running.
  std::vector<std::shared_ptr<Pending>> failed;
  bool stopping = false;
  std::thread thread;
};

Worker::Worker() = default;

Worker::~Worker() {
  if (!queue_ || !queue_->thread.joinable()) return;
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->stopping = true;
  }
  queue_->filled.notify_one();
  queue_->thread.join();
}

std::shared_ptr<Pending> Worker::push(Task task, bool background) {
  if (!queue_) queue_ = std::make_unique<Queue>();
  auto outcome = std::make_shared<Pending>();
  if (!background || !queue_->start()) {
    queue_->run({std::move(task), outcome});
    return outcome;
  }
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->entries.push_back({std::move(task), outcome});
  }
  queue_->filled.notify_one();
  return outcome;
}

void Worker::wait_until_idle() const {
  if (current_queue == queue_.get()) return;
  std::unique_lock lock(queue_->mutex);
  queue_->emptied.wait(lock, [&] { return queue_->entries.empty(); });
}

std::optional<std::string> Worker::find_lost_error() {
  if (current_queue == queue_.get()) return std::nullopt;
  const std::lock_guard lock(queue_->mutex);
  std::optional<std::string> lost;
  std::erase_if(queue_->failed, [&](const std::shared_ptr<Pending>& outcome) {
    if (outcome->reported()) return true;
    if (outcome.use_count() > 1) return false;
    if (!lost) lost = outcome->error()->what();
    return true;
  });
  return lost;
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::system, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::transport, error.what()};
  }
}

}  // namespace mpx::detail
