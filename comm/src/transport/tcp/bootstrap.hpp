#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "mpx/error.hpp"
#include "mpx/tcp.hpp"

namespace mpx::detail {

// Collective. A communicator over TCP, of ranks that tell each other their addresses over `first`.
inline Communicator connect_over_tcp(const Communicator& first, const CommOptions& options) {
  std::optional<TcpEndpoint> endpoint;
  try {
    endpoint.emplace();
  } catch (const Error& error) {
    first.refuse(std::string("set-up for MPX_TRANSPORT=tcp: ") + error.what());
  }
  std::array<char, 128> own = {};
  endpoint->address().copy(own.data(), own.size() - 1);
  std::vector<decltype(own)> all(first.size());
  first.allgather(ConstBuffer{own.data(), own.size(), DType::uint8},
                  Buffer{all.data(), all.size() * own.size(), DType::uint8});
  std::vector<std::string> addresses;
  addresses.reserve(all.size());
  for (const auto& each : all) addresses.emplace_back(each.begin(), std::ranges::find(each, '\0'));
  return endpoint->connect(addresses, options);
}

}  // namespace mpx::detail
