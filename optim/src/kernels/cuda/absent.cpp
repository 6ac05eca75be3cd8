// In place of this folder, in a build without CUDA, where no communicator has a device.
#include "kernels/update.hpp"
#include "mpx/error.hpp"

namespace mpx::detail {

std::unique_ptr<DeviceUpdater> make_device_updater(int /*device*/) {
  throw Error(ErrorCode::device, "this build of mpx has no CUDA");
}

}  // namespace mpx::detail
