// The memory that the ranks of one host share, and how they wait on it.
//
// Each rank has a region, in which it alone advances the counters. A counter is stored with
// release order after the writes or reads that it reports, and loaded with acquire order before
// those that it permits. Counters have 64 bits, so they never wrap.
#pragma once

#include <array>
#include <string>

#include "channel/channel.hpp"
#include "handshake/control.hpp"
#include "message/message.hpp"
#include "shm/backoff.hpp"
#include "shm/shared_file.hpp"
#include "transport/host_link.hpp"

namespace mpx::detail {

class Arena {
 public:
  // How many rounds of each phase a rank has published and released.
  using Progress = std::array<Counter, 4>;

  // Its members are the local ranks.
  Arena(HostLink& link, std::size_t slot_bytes, std::size_t notice_bytes)
      : link_(link),
        members_(group().local_ranks),
        index_(group().local_rank()),
        notice_bytes_(round_up(notice_bytes, kApart)),
        slot_bytes_(round_up(slot_bytes, kApart)),
        region_bytes_(round_up(
            kNoticesAt + 2 * notice_bytes_ + Channel::kDepth * size() * slot_bytes_, kPage)) {}

  // Collective over all of the link's ranks. If any cannot map its arena, all return the reason.
  [[nodiscard]] std::string connect(Control& control) {
    const std::size_t bytes = region_bytes_ * size();
    std::string why_not = file_.connect(control, bytes, [&] {
      file_.reserve(index_ * region_bytes_, region_bytes_);
      data_ = file_.map(bytes);
    });
    file_.close();
    return why_not;
  }

  [[nodiscard]] Link& link() const { return link_; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] std::size_t region_bytes() const { return region_bytes_; }
  [[nodiscard]] std::size_t notice_bytes() const { return notice_bytes_; }
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }

  [[nodiscard]] Progress& progress(int rank) const {
    return *reinterpret_cast<Progress*>(region(rank));
  }
  // A rank has two notices for the handshake, and Channel::kDepth slots for each owner.
  [[nodiscard]] std::byte* notice(int rank, std::size_t index) const {
    return region(rank) + kNoticesAt + index * notice_bytes_;
  }
  [[nodiscard]] std::byte* slot(int rank, int owner, std::size_t index) const {
    return notice(rank, 2) + (index * size() + owner) * slot_bytes_;
  }

  // Waits until ready(peer), which once true stays true. An error names all peers that are late.
  template <class Ready>
  void wait(int peer, const Ready& ready) const {
    for (int spins = 0; !ready(peer); ++spins) {
      if (spins == kSpins) return wait_long(peer, ready);
      Backoff::relax();
    }
  }

 private:
  static constexpr int kSpins = 256;
  static constexpr std::size_t kPage = 4096;
  // A region is the progress, the notices and the slots.
  static constexpr std::size_t kNoticesAt = kApart;
  static_assert(sizeof(Progress) <= kLine);

  template <class Ready>
  [[gnu::noinline]] void wait_long(int peer, const Ready& ready) const {
    const auto late = [&] {
      std::vector<int> ranks = {members_[peer]};
      for (int other = 0; other < size(); ++other) {
        if (other != peer && other != index_ && !ready(other)) ranks.push_back(members_[other]);
      }
      return ranks;
    };
    Wait wait(link_.waits(), Backoff::Clock::now());
    try {
      for (Backoff backoff(0); !ready(peer);) {
        const Backoff::Clock::duration waited = backoff.pause();
        const bool is_long = wait.lasted(waited);
        if (!keep_waiting(waited) && !ready(peer)) link_.monitor().throw_late(late());
        if (is_long) wait.report(late());
      }
    } catch (const Error&) {
      wait.give_up(late());
      throw;
    }
  }

  [[nodiscard]] const Group& group() const { return link_.group(); }
  [[nodiscard]] std::byte* region(int rank) const { return data_ + rank * region_bytes_; }
  [[nodiscard]] bool keep_waiting(Backoff::Clock::duration waited) const {
    // With other hosts, this rank has transfers of its own under way.
    if (waited >= Backoff::kYieldFor || size() < group().size) link_.transport().progress();
    return waited < group().timeout && !link_.monitor().must_stop(Backoff::Clock::now());
  }

  HostLink& link_;
  std::span<const int> members_;
  int index_;
  std::size_t notice_bytes_;
  std::size_t slot_bytes_;
  std::size_t region_bytes_;
  SharedFile file_;
  std::byte* data_ = nullptr;
};

// Starts fetching the first lines of a message that another core has written. For the rest, the
// processor's own prefetcher keeps more lines under way.
inline void prefetch(const std::byte* message, std::size_t bytes = ~std::size_t{0}) {
  for (std::size_t at = 0; at < std::min(bytes, kFirstPiece + 1024); at += kLine)
    __builtin_prefetch(message + at);
}

}  // namespace mpx::detail
