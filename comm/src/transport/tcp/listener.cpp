#include "transport/tcp/listener.hpp"

#include <algorithm>
#include <cerrno>

namespace mpx::detail {

Listener::Caller* Listener::accept() {
  Socket accepted;
  accepted.accept(socket_);
  if (!accepted.is_open()) return nullptr;
  Caller& caller = *std::ranges::min_element(
      callers_, {}, [](const Caller& each) { return each.socket.is_open() ? each.arrival : 0; });
  caller.socket.close();
  caller.socket.take_over(accepted);
  caller.received = 0;
  caller.arrival = ++arrivals_;
  return &caller;
}

bool Listener::has_shown_the_key(Caller& caller) const {
  const ssize_t got =
      recv(caller.socket.number(), reinterpret_cast<char*>(&caller.hello) + caller.received,
           sizeof(Hello) - caller.received, 0);
  if (got < 0 && errno == EAGAIN) return false;
  if (got > 0) caller.received += got;
  if (got > 0 && caller.received < sizeof(Hello)) return false;
  // A constant-time comparison, so that timing does not leak the key.
  int differs = got > 0 ? 0 : 1;
  for (std::size_t i = 0; i < address_.key.size(); ++i)
    differs |= caller.hello.key[i] ^ address_.key[i];
  if (differs != 0) caller.socket.close();
  return differs == 0;
}

void Listener::close() noexcept {
  socket_.close();
  for (Caller& caller : callers_) caller.socket.close();
}

}  // namespace mpx::detail
