#include "channel/transport_channel.hpp"

#include <algorithm>
#include <utility>

namespace mpx::detail {

TransportChannel::TransportChannel(Link& link, std::vector<Member> members, int places,
                                   std::size_t slot_bytes)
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

void TransportChannel::begin(bool /*overwrite*/, Stream stream) { stream_ = stream; }

std::byte* TransportChannel::take(Phase phase, std::size_t round, int owner) {
  return owner == index_ ? inbox(phase, round, owner) : slot(to_owners, round, owner);
}

void TransportChannel::publish(Phase phase, std::size_t round,
                               std::span<const std::size_t> outgoing,
                               std::span<const std::size_t> incoming) {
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

const std::byte* TransportChannel::view(Phase phase, std::size_t round, int peer) {
  link_.wait(ticket(phase, round), stream_);
  return inbox(phase, round, peer);
}

// A rank that viewed nothing may still have been sending.
void TransportChannel::release(Phase phase, std::size_t round) {
  link_.wait(ticket(phase, round), stream_);
}

std::byte* TransportChannel::slot(Row row, std::size_t round, int member) const {
  return slots_ + (((round % kDepth) * rows + row) * members_.size() + member) * slot_bytes_;
}

std::byte* TransportChannel::inbox(Phase phase, std::size_t round, int peer) const {
  return slot(phase == Phase::reduce ? from_peers : from_owners, round, peer);
}

Link::Ticket& TransportChannel::ticket(Phase phase, std::size_t round) {
  return tickets_[static_cast<std::size_t>(phase)][round % kDepth];
}

}  // namespace mpx::detail
