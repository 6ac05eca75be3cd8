#pragma once

#include <memory>

#include "mpx/transport.hpp"

namespace mpx::test {

// A device transport for ranks that are threads and share a GPU. They tell each other of pointers
// and events over `host`, and each receiver copies. So a post waits for its peers' hosts, and no
// graph can capture it.
std::shared_ptr<Transport> peer_copy_transport(std::shared_ptr<Transport> host);

}  // namespace mpx::test
