#pragma once

#include "comm/agreement.hpp"
#include "mpx/tcp.hpp"

namespace mpx::detail {

// Collective. A communicator over TCP, of ranks that tell each other their addresses over `first`.
inline Communicator connect_over_tcp(const Communicator& first, const CommOptions& options) {
  constexpr std::string_view kOperation = "set-up over TCP";
  std::optional<TcpEndpoint> endpoint;
  agree(first, {.operation = kOperation, .fault = attempt([&] { endpoint.emplace(); })});
  return endpoint->connect(gather_texts(first, kOperation, endpoint->address()), options);
}

}  // namespace mpx::detail
