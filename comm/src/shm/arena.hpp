// The memory that the ranks of one host share, and how they wait on it.
//
// Each rank has a region, in which it alone advances the counters. A counter is stored with
// release order after the writes or reads that it reports, and loaded with acquire order before
// those that it permits. Counters have 64 bits, so they never wrap.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "comm/tuning.hpp"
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

  // For the handshake and the channel of all the link's ranks.
  Arena(HostLink& link, const Tuning& tuning);
  // For the channel of this host's ranks, which it numbers as `members` does.
  Arena(HostLink& link, std::span<const int> members, std::size_t slot_bytes,
        std::size_t notice_bytes = 0);

  // Collective over all of the link's ranks. Unless each could map its arena, it says why on all.
  [[nodiscard]] std::string connect(Control& control);

  [[nodiscard]] Link& link() const { return link_; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] std::size_t region_bytes() const { return region_bytes_; }
  [[nodiscard]] std::size_t notice_bytes() const { return notice_bytes_; }
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }

  [[nodiscard]] Progress& progress(int rank) const;
  // A rank has two notices for the handshake, and Channel::kDepth slots for each owner.
  [[nodiscard]] std::byte* notice(int rank, std::size_t index) const;
  [[nodiscard]] std::byte* slot(int rank, int owner, std::size_t index) const;

  // Waits until ready(peer), which once true stays true. An error names every peer that is not
  // ready.
  template <class Ready>
  void wait(int peer, const Ready& ready) const {
    Backoff::Clock::duration waited{};
    for (Backoff backoff(kSpins); !ready(peer);) {
      waited = backoff.pause();
      if (waited.count() == 0 || keep_waiting(waited) || ready(peer)) continue;
      std::vector<int> late = {members_[peer]};
      for (int other = 0; other < size(); ++other) {
        if (other != peer && other != index_ && !ready(other)) late.push_back(members_[other]);
      }
      link_.counters().waiting += waited;
      link_.monitor().throw_late(late);
    }
    if (waited.count() != 0) link_.counters().waiting += waited;
  }

 private:
  static constexpr int kSpins = 256;

  [[nodiscard]] const Group& group() const { return link_.group(); }
  [[nodiscard]] std::byte* region(int rank) const { return data_ + rank * region_bytes_; }
  [[nodiscard]] bool keep_waiting(Backoff::Clock::duration waited) const;

  HostLink& link_;
  std::vector<int> members_;
  int index_;
  std::size_t notice_bytes_;
  std::size_t slot_bytes_;
  std::size_t region_bytes_;
  SharedFile file_;
  std::byte* data_ = nullptr;
};

// Starts fetching lines that another core has written, all at once.
inline void prefetch(const std::byte* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kLine) __builtin_prefetch(data + at);
}

}  // namespace mpx::detail
