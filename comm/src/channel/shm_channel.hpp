#pragma once

#include <vector>

#include "channel/channel.hpp"
#include "shm/arena.hpp"

namespace mpx::detail {

// A channel that lends the arena's slots in place.
//
// A slot's next writer is always its last reader. That rank has the cache lines already, so they
// cross between cores once for each message, where a fixed writer would fetch them back first. So
// an owner writes its result over the message from the next rank, where it may. Otherwise the slots
// change hands on each lap of kDepth rounds.
class ShmChannel final : public Channel {
 public:
  // `own` is kDepth slots for what this rank contributes to itself, or null if it never does.
  ShmChannel(Arena& arena, std::uint64_t first_round, std::byte* own);

  void begin(bool overwrite, Stream stream) override;
  std::byte* take(Phase phase, std::size_t round, int owner) override;
  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> incoming) override;
  const std::byte* view(Phase phase, std::size_t round, int peer) override;
  void release(Phase phase, std::size_t round) override;

 private:
  enum Event : std::size_t { published = 0, released = 2 };
  static std::size_t counter(Event event, Phase phase) {
    return event + static_cast<std::size_t>(phase);
  }

  [[nodiscard]] int next(int rank) const { return rank + 1 < size_ ? rank + 1 : 0; }
  [[nodiscard]] std::byte* contribution(std::size_t round, int from, int owner) const;
  [[nodiscard]] std::byte* result(std::size_t round, int owner) const;
  void await(Event event, Phase phase, std::size_t round, int peer);

  Arena& arena_;
  int rank_;
  int size_;
  bool overwrite_ = false;
  std::uint64_t base_;  // The rounds before this call. Every rank counts the same.
  std::uint64_t end_;   // The rounds so far.
  // Each peer's counters as last read. Reading them again would take their line from the peer.
  std::vector<std::array<std::uint64_t, 4>> seen_;
  std::byte* own_;
};

}  // namespace mpx::detail
