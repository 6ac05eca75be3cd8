#include <nvtx3/nvToolsExt.h>

#include "reduce/runtime/profiler.hpp"

namespace mpx::detail {
namespace {

// Null unless a profiler is attached.
nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("mpx");
  return handle;
}

void push_range(const char* name) {
  nvtxEventAttributes_t range = {};
  range.version = NVTX_VERSION;
  range.size = sizeof range;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &range);
}

}  // namespace

const ProfilerHooks* nvtx_hooks() {
  static constexpr ProfilerHooks kHooks = {push_range, [] { nvtxDomainRangePop(domain()); }};
  return domain() != nullptr ? &kHooks : nullptr;
}

}  // namespace mpx::detail
