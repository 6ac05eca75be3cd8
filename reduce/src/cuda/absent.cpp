// In place of this folder, in a build without CUDA.
#include "mpx/error.hpp"
#include "reduce/device_kernels.hpp"
#include "reduce/runtime/profiler.hpp"

namespace mpx {
namespace {

[[noreturn]] void throw_absent() {
  throw Error(ErrorCode::device,
              "no GPU can be used: this build of mpx has no CUDA (MPX_WITH_CUDA)");
}

}  // namespace

int cuda_device_count() { throw_absent(); }

namespace detail {

std::unique_ptr<DeviceKernels> make_device_kernels(int /*device*/) { throw_absent(); }
void select_device(int /*device*/) { throw_absent(); }
bool thread_has_context() { return false; }
const ProfilerHooks* nvtx_hooks() { return nullptr; }

int current_device() { throw_absent(); }
int device_holding(const void* /*data*/, std::string_view /*role*/, Stream /*stream*/,
                   int /*otherwise*/) {
  throw_absent();
}

}  // namespace detail
}  // namespace mpx
