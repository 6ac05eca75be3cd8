// In place of this folder, in a build without CUDA, where no communicator has a device.
#include <stdexcept>

#include "baselines/nccl_peer.hpp"
#include "data/gpu.hpp"
#include "step/unsharded_pass.hpp"

namespace mpx::bench {
namespace {

[[noreturn]] void throw_absent() { throw std::runtime_error("this build has no CUDA"); }

}  // namespace

std::unique_ptr<Gpu> open_gpu(const Device& /*device*/) { throw_absent(); }
std::unique_ptr<NcclPeer> connect_nccl_peer(const Job& /*job*/, NcclTuning /*tuning*/) {
  throw_absent();
}
void add_squares_on_device(const Buffer& /*gradients*/, double* /*total*/, Stream /*stream*/) {
  throw_absent();
}
void run_pass_on_device(const Pass& /*pass*/, Stream /*stream*/) { throw_absent(); }

}  // namespace mpx::bench
