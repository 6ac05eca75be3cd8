#pragma once

#include <memory>
#include <string>
#include <vector>

#include "mpx/transport.hpp"

namespace mpx::test {

// Transports for ranks that are forked processes. A message must fit in a socket's buffer.
class Sockets {
 public:
  explicit Sockets(int size);
  Sockets(const Sockets&) = delete;
  Sockets& operator=(const Sockets&) = delete;
  ~Sockets() { close_all_but(-1); }

  // In that rank's process. Its peers then notice when it ends.
  std::shared_ptr<Transport> transport(int rank, const std::string& host);
  void close_all_but(int rank);

 private:
  class Endpoint;

  std::vector<std::vector<int>> ends_;  // By rank and peer.
};

}  // namespace mpx::test
