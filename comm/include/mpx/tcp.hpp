// mpx over TCP, for a program that has no MPI.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "mpx/communicator.hpp"
#include "mpx/export.hpp"
#include "mpx/options.hpp"

namespace mpx {

namespace detail {
class Listener;
}

/// A listening socket from which one rank creates a communicator over TCP. Each rank creates an
/// endpoint, the program exchanges their addresses through a store, a directory or its launcher,
/// and each rank calls connect().
///
/// An address contains a random key, and only connections that know the key are accepted. So
/// exchange addresses through a channel that only the job can read. The traffic is not encrypted.
class MPX_EXPORT TcpEndpoint {
 public:
  /// Starts listening on a network interface, such as `eth0`. The default comes from
  /// `MPX_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME`. From a comma-separated list it takes the first
  /// interface that is up. If none is named, it uses the address of the machine's host name, or
  /// else loopback.
  explicit TcpEndpoint(std::string_view interface = {});
  TcpEndpoint(TcpEndpoint&&) = default;
  TcpEndpoint& operator=(TcpEndpoint&&) = default;

  /// Returns the address to give to the other ranks. It is one line of fewer than 128 characters.
  [[nodiscard]] const std::string& address() const { return address_; }

  /// Connects to the other ranks and returns the communicator. Collective. Call it once per
  /// endpoint, with the addresses of all ranks in rank order. A rank whose list is invalid cannot
  /// tell the others, which fail or time out.
  Communicator connect(std::span<const std::string> addresses, const CommOptions& options = {});

 private:
  std::shared_ptr<detail::Listener> listener_;
  std::string address_;
};

}  // namespace mpx
