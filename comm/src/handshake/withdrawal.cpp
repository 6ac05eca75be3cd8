#include "comm/withdrawal.hpp"

#include <array>
#include <atomic>
#include <cstring>
#include <string>

#include "engine/settings.hpp"
#include "reduce/runtime/errors.hpp"
#include "topology/butterfly.hpp"

namespace mpx::detail {

void Withdrawal::check() const {
  if (rank_plus_one == 0) return;
  throw Withdrawn(ErrorCode::system,
                  "rank " + std::to_string(rank_plus_one - 1) + " ran out of memory");
}

void withdraw(Transport& transport, std::span<std::byte> memory,
              std::chrono::nanoseconds timeout) noexcept try {
  constexpr std::size_t kMostLevels = 32;
  const int rank = transport.rank();
  const int size = transport.size();
  const std::size_t bytes = memory.size() / 2;
  const Withdrawal news{static_cast<std::uint64_t>(rank) + 1};
  std::memcpy(memory.data(), &news, sizeof news);

  std::array<Transport::Batch, kMostLevels> batches{};
  std::size_t posted = 0;
  for (std::int64_t span = 1; span < size; span *= 2) {
    const std::optional<Level> level = level_of(rank, size, span);
    if (!level) continue;
    std::array<Transport::Send, kMostLevels> sends{};
    std::size_t count = 0;
    const auto send = [&](int peer) { sends[count++] = {peer, memory.data(), bytes}; };
    if (level->send_to >= 0) send(level->send_to);
    level->for_each_forward(rank, send);
    const Transport::Receive unread{level->receive_from, memory.data() + bytes, bytes};
    batches[posted++] = transport.post(std::span(sends).first(count), {&unread, 1}, {});
  }
  // A peer that comes later still hears, unless the transport cancels what it was given to send.
  const Transport::Deadline deadline = Transport::Deadline::clock::now() + grace_of(timeout);
  for (const Transport::Batch batch : std::span(batches).first(posted)) {
    if (!transport.wait(batch, {}, deadline).empty()) return;
  }
} catch (...) {  // NOLINT(bugprone-empty-catch): the peers still have their deadline.
}

std::span<std::byte> check_in_memory() noexcept {
  // Used round-robin, since ranks may be threads of one process.
  static std::array<std::array<std::byte, 2 * sizeof(Withdrawal)>, 256> memory;
  static std::atomic<std::size_t> turn;
  return memory[turn++ % memory.size()];
}

void withdraw_from_setup(Transport& transport, const CommOptions& options) {
  withdraw(transport, check_in_memory(), Settings::resolve(options).timeout);
  transport.abort();
  throw with_subject([] { return "set-up"; }, out_of_memory());
}

}  // namespace mpx::detail
