#include "engine/worker.hpp"

#include <pthread.h>

#include <bit>
#include <system_error>
#include <utility>

#include "reduce/runtime/errors.hpp"
#include "reduce/runtime/waiting.hpp"

namespace mpx::detail {
namespace {

// The worker whose task this thread is in.
thread_local const Worker* current_worker = nullptr;

}  // namespace

Worker::~Worker() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  filled_.notify_one();
  thread_.join();
}

bool Worker::is_current() const { return current_worker == this; }

std::shared_ptr<Pending> Worker::push(Task task, bool background) {
  used_ = true;
  auto outcome = std::make_shared<Pending>();
  background = background && start();
  {
    const std::lock_guard lock(mutex_);
    // So that a task can fail without memory.
    failed_.reserve(std::bit_ceil(failed_.size() + entries_.size() + 1));
    ++pushed_;
    if (background) {
      entries_.push_back({std::move(task), outcome});
      filled_.notify_one();
      return outcome;
    }
  }
  run({std::move(task), outcome});
  return outcome;
}

bool Worker::start() {
  try {
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  } catch (const std::system_error&) {
    return false;
  }
  return true;
}

void Worker::serve() {
  pthread_setname_np(pthread_self(), "mpx-worker");
  std::unique_lock lock(mutex_);
  while (true) {
    filled_.wait(lock, [&] { return !entries_.empty() || stopping_; });
    if (entries_.empty()) return;
    {  // What the task holds is released before anyone is told that the queue is empty.
      const Entry entry = std::move(entries_.front());
      lock.unlock();
      run(entry);
    }
    lock.lock();
    entries_.pop_front();
    if (entries_.empty()) emptied_.notify_all();
  }
}

void Worker::run(const Entry& entry) {
  const Worker* const outer = std::exchange(current_worker, this);
  fresh_ = true;
  try {
    const bool found_inf = entry.task();
    entry.outcome->finish(found_inf);
  } catch (const std::exception&) {
    const std::lock_guard lock(mutex_);
    failed_.push_back(entry.outcome);
    entry.outcome->fail(current_error());
  }
  current_worker = outer;
}

bool Worker::wait_until_idle() {
  return is_current() || wait_interruptibly(mutex_, emptied_, [&] { return entries_.empty(); });
}

void Worker::join() {
  if (is_current()) return;
  std::unique_lock lock(mutex_);
  emptied_.wait(lock, [&] { return entries_.empty(); });
}

std::optional<std::string> Worker::find_lost_error() {
  if (is_current()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  const auto is_lost = [](const std::shared_ptr<Pending>& outcome) {
    return !outcome->reported() && outcome.use_count() == 1;
  };
  std::optional<std::string> lost;
  for (const std::shared_ptr<Pending>& outcome : failed_) {
    if (!is_lost(outcome)) continue;
    if (!lost) lost = outcome->error()->what();
    outcome->mark_reported();
  }
  std::erase_if(failed_, [](const auto& outcome) { return outcome->reported(); });
  return lost;
}

}  // namespace mpx::detail
