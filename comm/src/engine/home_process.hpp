#pragma once

#include <pthread.h>

#include "reduce/arguments.hpp"

namespace mpx::detail {

// The process that made a communicator. A forked child has neither its shared memory nor its
// threads. Forks are counted, since getpid() is a system call.
class HomeProcess {
 public:
  HomeProcess() {
    [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  }

  [[nodiscard]] bool is_this() const { return forks_at_home_ == forks; }

  void check() const {
    if (!is_this()) reject("a forked child cannot use its parent's communicator");
  }

 private:
  static inline unsigned forks = 0;  // Written only while a child has one thread.
  unsigned forks_at_home_ = forks;
};

}  // namespace mpx::detail
