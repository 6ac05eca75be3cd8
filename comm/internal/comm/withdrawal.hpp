// How a rank that has run out of memory tells the others, over any transport, with no memory.
//
// A transport matches messages in order and by size, so a rank can only send what its peers expect.
// Every call starts with a handshake, and every exchange of set-up with a check-in. Their messages
// do not depend on the call, and start with a Withdrawal. In between, nothing is allocated. So a
// rank that fails sends its messages of the next such exchange all at once, and the others forward
// the Withdrawal as they would a header.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

#include "mpx/error.hpp"
#include "mpx/options.hpp"
#include "mpx/transport.hpp"

namespace mpx::detail {

// What the other ranks throw. All of them hear of it.
struct Withdrawn : Error {
  using Error::Error;
};

struct Withdrawal {
  std::uint64_t rank_plus_one = 0;  // 0 if nobody has withdrawn.

  void merge(const Withdrawal& other) {
    rank_plus_one = std::max(rank_plus_one, other.rank_plus_one);
  }
  // Throws Withdrawn if anybody has.
  void check() const;
};

// How long a rank that has failed waits for its peers to receive the news.
inline std::chrono::nanoseconds grace_of(std::chrono::nanoseconds timeout) {
  return std::min<std::chrono::nanoseconds>(timeout / 4, std::chrono::seconds(5));
}

// Takes the place of an exchange by recursive doubling, whose messages are each half as long as
// `memory`. The transport must be aborted afterwards.
void withdraw(Transport& transport, std::span<std::byte> memory,
              std::chrono::nanoseconds timeout) noexcept;

// Memory for a withdrawal from a check-in. It lasts as long as the process.
std::span<std::byte> check_in_memory() noexcept;

// For a rank that has no memory for its communicator. Withdraws, aborts the transport and throws.
[[noreturn]] void withdraw_from_setup(Transport& transport, const CommOptions& options);

}  // namespace mpx::detail
