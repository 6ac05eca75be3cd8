// Showing mpx's calls in a profiler. A build with CUDA also gives NVTX ranges, in the domain "mpx".
#pragma once

#include "mpx/export.hpp"

namespace mpx {

/// Callbacks that open and close a range around each collective and each phase of an optimizer
/// step. They run on the thread that does the work, which may be one of mpx's, and a thread's
/// ranges nest. `name` is a string literal, such as "mpx::allreduce". They must not throw or call
/// mpx.
struct ProfilerHooks {
  void (*begin)(const char* name) = nullptr;
  void (*end)() = nullptr;
};

/// Installs the hooks for the whole process, and null removes them. `*hooks` is not copied, and
/// must outlive every range that it begins. Throws an Error unless both callbacks are set.
MPX_EXPORT void set_profiler_hooks(const ProfilerHooks* hooks);

}  // namespace mpx
