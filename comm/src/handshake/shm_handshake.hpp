#pragma once

#include "handshake/handshake.hpp"
#include "shm/arena.hpp"

namespace mpx::detail {

// The handshake in shared memory. Each rank posts a notice with its header, and reads everyone's.
// Two notices a rank suffice: it writes the one for exchange k + 2 only after it has seen every
// peer's for k + 1, which they posted after reading those for k.
class ShmHandshake final : public Handshake {
 public:
  ShmHandshake(Arena& arena, std::uint64_t first_sequence)
      : arena_(arena), sequence_(first_sequence + 1) {}

  [[nodiscard]] std::size_t eager_bytes() const { return arena_.notice_bytes() - kApart; }
  // Where a rank's eager message of the coming exchange lies, until the exchange after that. The
  // places change hands as a channel's slots do, so that the last reader of one writes it next.
  [[nodiscard]] std::byte* eager_message(int rank) const {
    const int keeper = rank + turn_ < arena_.size() ? rank + turn_ : rank + turn_ - arena_.size();
    return arena_.notice(keeper, sequence_ % 2) + kApart;
  }

  // This rank's half of the coming exchange.
  void post(const Header& header) {
    Notice& own = notice(arena_.index());
    own.header = header;
    own.sequence.store(sequence_, std::memory_order_release);
  }

  // The bytes that wanted(peer) names are prefetched as soon as that peer's notice is there.
  template <class Wanted>
  Header exchange(const Header& header, const Wanted& wanted) {
    post(header);
    count(arena_.link().counters().within_host, arena_.size() - 1, sizeof(Header));
    Header merged = header;
    for (int peer = 0; peer < arena_.size(); ++peer) {
      if (peer == arena_.index()) continue;
      const std::span<const std::byte> eager = wanted(peer);
      arena_.wait(peer, [&](int rank) {
        return notice(rank).sequence.load(std::memory_order_acquire) == sequence_;
      });
      prefetch(eager.data(), eager.size());
      merged.merge(notice(peer).header);
    }
    if (++sequence_ % 2 == 0 && ++turn_ == arena_.size()) turn_ = 0;
    return merged;
  }
  Header exchange(const Header& header) override {
    return exchange(header, [](int /*peer*/) { return std::span<const std::byte>(); });
  }

 private:
  struct Notice {
    Counter sequence;
    Header header;
  };
  static_assert(sizeof(Notice) <= kLine);

  [[nodiscard]] Notice& notice(int rank) const {
    return *reinterpret_cast<Notice*>(arena_.notice(rank, sequence_ % 2));
  }

  Arena& arena_;
  std::uint64_t sequence_;  // Of the coming exchange.
  int turn_ = 0;
};

}  // namespace mpx::detail
