// NCCL as the transport of device memory.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "mpx/transport.hpp"
#include "topology/group.hpp"

namespace mpx::detail {

// Loads NCCL, from `path` unless that is empty, and returns its version or throws an Error.
std::string load_nccl(const std::string& path);

// One rank makes it, and all ranks connect with it.
std::vector<char> make_nccl_id();

// Collective. The result is fit for a Watchdog.
std::shared_ptr<Transport> connect_nccl(const std::vector<char>& id, const Group& group,
                                        int device);

}  // namespace mpx::detail
