#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace mpx::detail {

// The pauses between the polls of one wait. It spins, then yields, then sleeps, since there may be
// more ranks than cores. A wait that ends while it spins never reads the clock.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Backoff(int spins) : spins_(spins) {}

  // Returns how long the wait has lasted, which is zero while it spins.
  Clock::duration pause() {
    if (spins_ > 0) {
      --spins_;
      relax();
      return {};
    }
    const Clock::time_point now = Clock::now();
    if (start_ == Clock::time_point{}) start_ = now;
    const Clock::duration waited = now - start_;
    if (waited < kYieldFor) {
      std::this_thread::yield();
    } else {
      // In proportion, so that oversleeping adds a few percent to the wait.
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, kLongestSleep));
    }
    return waited;
  }

  static constexpr std::chrono::milliseconds kYieldFor{2};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("isb");  // `yield` does nothing on most cores.
#endif
  }

 private:
  static constexpr std::chrono::milliseconds kLongestSleep{1};

  int spins_;
  Clock::time_point start_;
};

}  // namespace mpx::detail
