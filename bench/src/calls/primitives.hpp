// What mpx's calls are made of, each alone.
#pragma once

#include <functional>

#include "mpx/buffer.hpp"

namespace mpx::bench {

// An empty kernel, with a parameter as large as that of mpx's.
void launch_nothing(Stream stream);

// A call that queues one NCCL group, in which a world of one sends these bytes to itself.
std::function<void()> nccl_group_to_self(const Buffer& from, const Buffer& to, Stream stream,
                                         bool blocking);

}  // namespace mpx::bench
