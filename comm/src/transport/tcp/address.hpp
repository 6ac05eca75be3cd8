// Where a rank listens, and how that is written: "10.0.0.7:41833/" and then the key.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <string>
#include <string_view>

namespace mpx::detail {

using Key = std::array<char, 32>;  // 128 random bits, as hex digits.

struct Address {
  // Throws an Error unless `text` is what to_text() writes.
  static Address parse(std::string_view text);
  // With port 0 and a new key. The interface is chosen as TcpEndpoint says.
  static Address of_interface(std::string_view names);

  [[nodiscard]] std::string place() const;  // Without the key, for messages.
  [[nodiscard]] std::string to_text() const;
  [[nodiscard]] sockaddr* data() { return reinterpret_cast<sockaddr*>(&storage); }
  [[nodiscard]] const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] socklen_t size() const {
    return storage.sin6_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  }

  sockaddr_in6 storage = {};  // It has room for IPv4 too.
  Key key = {};
};

}  // namespace mpx::detail
