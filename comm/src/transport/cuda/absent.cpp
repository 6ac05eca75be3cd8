// In place of this folder, in a build without CUDA. Looking for a device has failed before these.
#include "mpx/error.hpp"
#include "transport/nccl.hpp"

namespace mpx::detail {
namespace {

[[noreturn]] void throw_absent() {
  throw Error(ErrorCode::device, "this build of mpx has no NCCL");
}

}  // namespace

std::string load_nccl(const std::string& /*path*/) { throw_absent(); }
std::vector<char> make_nccl_id() { throw_absent(); }
std::shared_ptr<Transport> connect_nccl(const std::vector<char>& /*id*/, const Group& /*group*/,
                                        int /*device*/) {
  throw_absent();
}

}  // namespace mpx::detail
