#include "reduce/runtime/pending.hpp"

#include "reduce/runtime/profiler.hpp"
#include "reduce/runtime/waiting.hpp"

namespace mpx::detail {

void Pending::finish(bool found_inf) {
  const std::lock_guard lock(mutex_);
  found_inf_ = found_inf;
  done_.store(true, std::memory_order_release);
  finished_.notify_all();
}

void Pending::fail(const Error& error) {
  error_ = error;
  finish(/*found_inf=*/false);
}

bool Pending::ready() {
  if (done_.load(std::memory_order_acquire)) return true;
  if (process_ == getpid()) return false;
  // The thread that would finish it is the parent's, and may have held the mutex.
  error_.emplace(ErrorCode::invalid_argument, "a forked child cannot wait for its parent's call");
  done_ = true;
  return true;
}

void Pending::wait() {
  if (ready()) return;
  const ProfiledRange range("mpx::wait");
  if (!wait_interruptibly(mutex_, finished_, [&] { return done_.load(); })) throw interrupted();
}

void Pending::join() {
  if (ready()) return;
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return done_.load(); });
}

bool Pending::get() {
  wait();
  if (!error_) return found_inf_;
  mark_reported();
  throw Error(*error_);
}

}  // namespace mpx::detail
