// In place of the layer's `cuda` folders, in a build without CUDA. Looking for a device has failed
// before any of these is called.
#include "mpx/error.hpp"
#include "peer/gpu.hpp"
#include "transport/nccl.hpp"

namespace mpx::detail {
namespace {

[[noreturn]] void throw_absent() {
  throw Error(ErrorCode::device, "this build of mpx has no CUDA");
}

}  // namespace

std::string load_nccl(const std::string& /*path*/) { throw_absent(); }
std::vector<char> make_nccl_id() { throw_absent(); }
std::shared_ptr<Transport> connect_nccl(const std::vector<char>& /*id*/, const Group& /*group*/,
                                        int /*device*/) {
  throw_absent();
}

GpuIdentity identify_gpu(int /*device*/) { throw_absent(); }
IpcHandle export_memory(int /*device*/, std::byte* /*allocation*/) { throw_absent(); }
std::shared_ptr<std::byte> import_memory(int /*device*/, const IpcHandle& /*handle*/) {
  throw_absent();
}
void reach_gpu(int /*device*/, int /*peer*/) { throw_absent(); }
void launch_peer_kernel(int /*device*/, const PeerLaunch& /*launch*/, Stream /*stream*/) {
  throw_absent();
}
std::shared_ptr<CUstream_st> make_own_stream(int /*device*/) { throw_absent(); }

}  // namespace mpx::detail
