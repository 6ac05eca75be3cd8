#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "channel/channel.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// A channel whose slots are this rank's own. Each round of a phase is a batch on a transport, or
// several where there are more members than the link's window.
class TransportChannel final : public Channel {
  // A round has three rows with a slot for each member.
  enum Row : std::size_t { to_owners, from_peers, from_owners, rows };

 public:
  static constexpr std::size_t kSlots = kDepth * rows;  // For each member.

  // Ranks stand on a circle of places, on which all agree. Each sends to the next place first, so
  // that they do not all send to one at once, and both ends put a message in the same batch.
  struct Member {
    int rank;
    int place;
  };

  // It serves a group of the link's ranks, this one among them, and numbers them as `members` does.
  TransportChannel(Link& link, std::vector<Member> members, int places, std::size_t slot_bytes)
      : link_(link),
        members_(std::move(members)),
        index_(static_cast<int>(std::ranges::find(members_, link.group().rank, &Member::rank) -
                                members_.begin())),
        slot_bytes_(slot_bytes),
        slots_(link.allocate(kSlots * members_.size() * slot_bytes_)) {
    for (int member = 0; member < std::ssize(members_); ++member) {
      if (member == index_) continue;
      const int ahead = (members_[member].place + places - members_[index_].place) % places;
      turns_.push_back({ahead, member, true});
      turns_.push_back({places - ahead, member, false});
    }
    std::ranges::stable_sort(turns_, {}, &Turn::distance);
  }

  void begin(bool /*overwrite*/, Stream stream) override { stream_ = stream; }
  std::byte* take(Phase phase, std::size_t round, int owner) override {
    return owner == index_ ? inbox(phase, round, owner) : slot(to_owners, round, owner);
  }

  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> incoming) override {
    Link::Ticket last = 0;
    int batch = 0;
    for (const auto& [distance, member, sends] : turns_) {
      const int window = (distance - 1) / link_.window();
      if (std::exchange(batch, window) != window) last = std::max(last, link_.post(stream_));
      if (sends) {
        link_.send(members_[member].rank,
                   take(phase, round, phase == Phase::reduce ? member : index_), outgoing[member]);
      } else {
        link_.receive(members_[member].rank, inbox(phase, round, member), incoming[member]);
      }
    }
    ticket(phase, round) = std::max(last, link_.post(stream_));
  }

  const std::byte* view(Phase phase, std::size_t round, int peer) override {
    link_.wait(ticket(phase, round), stream_);
    return inbox(phase, round, peer);
  }

  // A rank that viewed nothing may still have been sending.
  void release(Phase phase, std::size_t round) override {
    link_.wait(ticket(phase, round), stream_);
  }

 private:
  struct Turn {
    int distance;
    int member;
    bool sends;
  };

  [[nodiscard]] std::byte* slot(Row row, std::size_t round, int member) const {
    return slots_ + (((round % kDepth) * rows + row) * members_.size() + member) * slot_bytes_;
  }
  [[nodiscard]] std::byte* inbox(Phase phase, std::size_t round, int peer) const {
    return slot(phase == Phase::reduce ? from_peers : from_owners, round, peer);
  }
  Link::Ticket& ticket(Phase phase, std::size_t round) {
    return tickets_[static_cast<std::size_t>(phase)][round % kDepth];
  }

  Link& link_;
  std::vector<Member> members_;
  int index_;
  std::vector<Turn> turns_;  // By distance.
  std::size_t slot_bytes_;
  std::byte* slots_;
  Stream stream_;
  std::array<std::array<Link::Ticket, kDepth>, 2> tickets_ = {};
};

}  // namespace mpx::detail
