#pragma once

#include <string>

#include "mpx/error.hpp"

namespace mpx::detail {

// What a transport of mpx's throws when it cannot go on with one peer. The message continues a
// sentence that a HostLink starts with the peer's rank and host.
struct PeerLost : Error {
  PeerLost(int rank, const std::string& predicate)
      : Error(ErrorCode::transport, predicate), peer(rank) {}

  int peer;
};

}  // namespace mpx::detail
