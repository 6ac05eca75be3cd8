#include "transport_mailbox.hpp"

#include <algorithm>
#include <utility>

#include "parcel.hpp"

namespace mpx::detail {

TransportMailbox::TransportMailbox(Link& link, std::vector<int> members, std::size_t most,
                                   std::size_t budget)
    : link_(link),
      members_(std::move(members)),
      rank_(static_cast<int>(std::find(members_.begin(), members_.end(), link.roster().rank) -
                             members_.begin())),
      size_(static_cast<int>(members_.size())),
      slot_bytes_(parcel_capacity(budget, kDepth * rows * size_, most)),
      slots_(link.allocate(kDepth * rows * size_ * slot_bytes_)) {}

void TransportMailbox::begin(bool /*overwrite*/, Stream stream) { stream_ = stream; }

std::byte* TransportMailbox::take(Phase phase, std::size_t round, int owner) {
  return slot(phase == Phase::reduce ? to_owners : from_owners, round, owner);
}

void TransportMailbox::publish(Phase phase, std::size_t round,
                               std::span<const std::size_t> outgoing,
                               std::span<const std::size_t> incoming) {
  // Each rank starts with its neighbour, so that they do not all send to one rank at once.
  for (int distance = 1; distance < size_; ++distance) {
    const int to = (rank_ + distance) % size_;
    const int from = (rank_ + size_ - distance) % size_;
    link_.send(members_[to], take(phase, round, phase == Phase::reduce ? to : rank_), outgoing[to]);
    link_.receive(members_[from], inbox(phase, round, from), incoming[from]);
  }
  ticket(phase, round) = link_.post(stream_);
}

const std::byte* TransportMailbox::view(Phase phase, std::size_t round, int peer) {
  link_.wait(ticket(phase, round), stream_);
  return inbox(phase, round, peer);
}

// A rank that viewed nothing may still have been sending.
void TransportMailbox::release(Phase phase, std::size_t round) {
  link_.wait(ticket(phase, round), stream_);
}

std::byte* TransportMailbox::slot(Row row, std::size_t round, int rank) const {
  return slots_ + (((round % kDepth) * rows + row) * size_ + rank) * slot_bytes_;
}

std::byte* TransportMailbox::inbox(Phase phase, std::size_t round, int peer) const {
  return slot(phase == Phase::reduce ? from_peers : from_owners, round, peer);
}

Link::Ticket& TransportMailbox::ticket(Phase phase, std::size_t round) {
  return tickets_[static_cast<std::size_t>(phase)][round % kDepth];
}

}  // namespace mpx::detail
