// What all waits share, so that an interrupt can end them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "mpx/error.hpp"
#include "mpx/interrupt.hpp"

namespace mpx::detail {

// How often a long wait looks for a reason to end early.
inline constexpr std::chrono::milliseconds kLookEvery{50};

inline Error interrupted() { return {ErrorCode::aborted, "the wait was interrupted"}; }

// Waits until done(), which is read under `mutex`. Returns false if it is interrupted first.
template <class Done>
[[nodiscard]] bool wait_interruptibly(std::mutex& mutex, std::condition_variable& changed,
                                      const Done& done) {
  do {
    std::unique_lock lock(mutex);
    if (changed.wait_for(lock, kLookEvery, done)) return true;
  } while (!interrupt_requested());
  return false;
}

}  // namespace mpx::detail
