#pragma once

#include <poll.h>

#include <array>
#include <cstdint>
#include <vector>

#include "transport/tcp/socket.hpp"

namespace mpx::detail {

// What a rank sends first when it dials another.
struct Hello {
  Key key;  // Of the rank that it dials.
  std::uint32_t rank;
};

// Accepts the connections that present its key. Others cannot delay them, whatever they send or
// withhold.
class Listener {
 public:
  // How many may be waiting to say hello. One more pushes out the oldest.
  static constexpr std::size_t kMostCallers = 128;

  explicit Listener(const Address& address) : address_(address) { socket_.listen(address_); }
  [[nodiscard]] const Address& address() const { return address_; }

  // Calls admit(rank, socket) for each caller that has shown the key, which may take it over. Adds
  // what is worth waiting for to `awaited`.
  template <class Admit>
  void poll(const Admit& admit, std::vector<pollfd>& awaited) {
    const auto hear = [&](Caller& caller) {
      if (!caller.socket.is_open() || !has_shown_the_key(caller)) return;
      admit(caller.hello.rank, caller.socket);
      caller.socket.close();
    };
    for (Caller& caller : callers_) hear(caller);
    for (std::size_t turn = 0; turn < kMostCallers; ++turn) {
      Caller* const caller = accept();
      if (caller == nullptr) break;
      hear(*caller);
    }
    awaited.push_back({socket_.number(), POLLIN, 0});
    for (const Caller& caller : callers_) {
      if (caller.socket.is_open()) awaited.push_back({caller.socket.number(), POLLIN, 0});
    }
  }

  void close() noexcept;

 private:
  struct Caller {
    Socket socket;
    Hello hello = {};
    std::size_t received = 0;
    std::uint64_t arrival = 0;
  };

  Caller* accept();
  // It hangs up on a caller with another key.
  bool has_shown_the_key(Caller& caller) const;

  Address address_;
  Socket socket_;
  std::array<Caller, kMostCallers> callers_;
  std::uint64_t arrivals_ = 0;
};

}  // namespace mpx::detail
