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

/// Where one rank of one communicator listens. Each rank makes an endpoint, the program gives every
/// rank the addresses of all, through a store, a folder or its launcher, and each calls connect().
///
/// An address holds a random key, and only a caller who has that key is let in. So pass addresses
/// by a way that only the job can read. What is sent afterwards is not encrypted.
class MPX_EXPORT TcpEndpoint {
 public:
  /// It listens on the interface that is named, such as `eth0`, or else on that of
  /// `MPX_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME`. Of a list with commas it takes the first that is
  /// up. Without any, it takes the address of the machine's host name, or else loopback.
  explicit TcpEndpoint(std::string_view interface = {});
  TcpEndpoint(TcpEndpoint&&) = default;
  TcpEndpoint& operator=(TcpEndpoint&&) = default;

  /// One line of text, of fewer than 128 characters.
  [[nodiscard]] const std::string& address() const { return address_; }

  /// Collective, and once for each endpoint. `addresses` has those of all ranks, in rank order. A
  /// rank whose list is invalid cannot tell the others, which fail or time out.
  Communicator connect(std::span<const std::string> addresses, const CommOptions& options = {});

 private:
  std::shared_ptr<detail::Listener> listener_;
  std::string address_;
};

}  // namespace mpx
