#pragma once

#include <atomic>

#include "mpx/profiler.hpp"

namespace mpx::detail {

// Null unless a tool such as Nsight Systems is attached to the process.
const ProfilerHooks* nvtx_hooks();

// A scope, as profilers see it. Without any, it costs one load.
class ProfiledRange {
 public:
  explicit ProfiledRange(const char* name) {
    if (wanted.load(std::memory_order_relaxed)) [[unlikely]]
      begin(name);
  }
  ProfiledRange(const ProfiledRange&) = delete;
  ProfiledRange& operator=(const ProfiledRange&) = delete;
  ~ProfiledRange() {
    if (own_ != nullptr) own_->end();
    if (nvtx_ != nullptr) nvtx_->end();
  }

  // True until a range has found that no profiler listens.
  static inline std::atomic<bool> wanted = true;

 private:
  void begin(const char* name);

  const ProfilerHooks* nvtx_ = nullptr;
  const ProfilerHooks* own_ = nullptr;
};

}  // namespace mpx::detail
