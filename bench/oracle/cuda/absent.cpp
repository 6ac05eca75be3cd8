// In place of this folder, in a build without CUDA.
#include <stdexcept>

#include "oracle/device_memory.hpp"

namespace mpx::oracle {
namespace {

[[noreturn]] void throw_absent() { throw std::runtime_error("this build has no CUDA"); }

}  // namespace

void use_device(int /*index*/) { throw_absent(); }
std::shared_ptr<std::byte> allocate_on_device(std::size_t /*bytes*/) { throw_absent(); }
void upload(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) { throw_absent(); }
void download(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) { throw_absent(); }

}  // namespace mpx::oracle
