// Showing mpx's calls in a profiler. A build with CUDA also gives NVTX ranges, in the domain "mpx".
#pragma once

#include "mpx/export.hpp"

namespace mpx {

/// They are called on the thread that does the work, which may be one of mpx's, around each
/// collective and each phase of an optimizer's step. A thread's ranges nest. `name`, such as
/// "mpx::allreduce", is a literal. They must not throw, or call mpx.
struct ProfilerHooks {
  void (*begin)(const char* name) = nullptr;
  void (*end)() = nullptr;
};

/// There is one set for the process, and null removes it. It must outlive the ranges that it
/// begins.
MPX_EXPORT void set_profiler_hooks(const ProfilerHooks* hooks);

}  // namespace mpx
