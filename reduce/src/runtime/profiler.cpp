#include "reduce/runtime/profiler.hpp"

#include "reduce/arguments.hpp"

namespace mpx {
namespace {

std::atomic<const ProfilerHooks*> profiler_hooks = nullptr;

}  // namespace

void set_profiler_hooks(const ProfilerHooks* hooks) {
  if (hooks != nullptr && (hooks->begin == nullptr || hooks->end == nullptr))
    detail::reject("set_profiler_hooks: begin and end must both be set");
  profiler_hooks = hooks;
  detail::ProfiledRange::wanted = true;
}

void detail::ProfiledRange::begin(const char* name) {
  nvtx_ = nvtx_hooks();
  own_ = profiler_hooks;
  if (nvtx_ != nullptr) nvtx_->begin(name);
  if (own_ != nullptr) own_->begin(name);
  if (nvtx_ != nullptr || own_ != nullptr) return;
  wanted = false;
  if (profiler_hooks != nullptr) wanted = true;  // Another thread has just set them.
}

}  // namespace mpx
