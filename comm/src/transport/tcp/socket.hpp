#pragma once

#include "transport/tcp/address.hpp"

namespace mpx::detail {

// A TCP socket that never blocks. A forked child, such as a data loader's worker, closes its copies
// at once. They would otherwise hide the parent's death from its peers.
class Socket {
 public:
  Socket() = default;
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(); }

  // These are for one that is not open, and throw an Error.
  void listen(Address& address);        // It gives the address its port.
  void dial(const Address& address);    // A failure to connect shows in the first send.
  void accept(const Socket& listener);  // It stays closed if nobody is calling.
  void take_over(Socket& other);

  void close() noexcept;
  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }

 private:
  // Calls make() for a descriptor, with no fork in between. Returns false if that gives none.
  template <class Make>
  bool open(const Make& make);
  void unlist() noexcept;
  static void watch_forks();
  static void close_all_in_child();

  int number_ = -1;
  // The open ones of the process are in a list.
  Socket* next_ = nullptr;
  Socket** points_here_ = nullptr;
};

}  // namespace mpx::detail
