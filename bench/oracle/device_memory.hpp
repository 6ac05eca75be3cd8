// Memory on the thread's current GPU, straight from CUDA and not through mpx. A fault throws a
// std::runtime_error.
#pragma once

#include <cstddef>
#include <memory>

namespace mpx::oracle {

void use_device(int index);

// Its contents are unspecified.
std::shared_ptr<std::byte> allocate_on_device(std::size_t bytes);

// These come after the work on the default stream, and have finished when they return.
void upload(void* to, const void* from, std::size_t bytes);
void download(void* to, const void* from, std::size_t bytes);

}  // namespace mpx::oracle
