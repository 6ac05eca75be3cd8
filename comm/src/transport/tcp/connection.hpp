// Messages on one TCP connection. Each is its length in 4 bytes, and then its bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/tcp/listener.hpp"

namespace mpx::detail {

// One message on its way out or in.
struct Transfer {
  int peer;
  bool sends;
  std::byte* data;
  std::uint32_t bytes;    // Of a receive: its room, until the length has come.
  std::size_t moved = 0;  // With the length.

  [[nodiscard]] bool done() const { return moved == sizeof bytes + bytes; }
};

// Nothing here blocks. When the connection fails, a call throws PeerLost.
class Connection {
 public:
  // NOLINTNEXTLINE(modernize-use-equals-default): the buffer stays untouched until it is used.
  Connection() {}

  // Starts or goes on with dialing. Returns whether the connection is ready.
  bool dial(int peer, const Address& address, int own_rank);
  void answer(Socket& socket);
  [[nodiscard]] bool is_ready() const { return ready_; }
  [[nodiscard]] Socket& socket() { return socket_; }

  // These move what they can, and return whether that was anything. Sends that follow the first to
  // the same peer share its system call.
  bool send(std::span<Transfer> transfers);
  bool receive(Transfer& transfer);

 private:
  void take_buffered(Transfer& transfer);

  Socket socket_;
  bool ready_ = false;
  // What has been read ahead, so that a short message takes one system call.
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::array<std::byte, 4096> buffer_;
};

}  // namespace mpx::detail
