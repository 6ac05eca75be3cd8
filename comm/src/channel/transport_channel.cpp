#include "channel/transport_channel.hpp"

#include "message/message.hpp"

namespace mpx::detail {

TransportChannel::TransportChannel(Link& link, std::vector<Member> members, int places,
                                   std::size_t slot_bytes)
    : link_(link),
      members_(std::move(members)),
      index_(static_cast<int>(std::ranges::find(members_, link.group().rank, &Member::rank) -
                              members_.begin())),
      slot_bytes_(slot_bytes),
      slots_(link.allocate(kSlots * members_.size() * (kLine + slot_bytes_))),
      splits_(link.accepts_user_buffers()),
      elsewhere_(members_.size()) {
  for (int member = 0; member < std::ssize(members_); ++member) {
    if (member == index_) continue;
    const int ahead = (members_[member].place + places - members_[index_].place) % places;
    turns_.push_back({ahead, member, true});
    turns_.push_back({places - ahead, member, false});
  }
  std::ranges::stable_sort(turns_, {}, &Turn::distance);
}

std::byte* TransportChannel::slot(Row row, std::size_t round, int member) const {
  const std::size_t number = ((round % kDepth) * rows + row) * members_.size() + member;
  return slots_ + number * (kLine + slot_bytes_) + kLine;
}

void TransportChannel::publish(Phase phase, std::size_t round,
                               std::span<const std::size_t> outgoing,
                               std::span<const std::size_t> incoming) {
  const bool reduces = phase == Phase::reduce;
  has_reduced_ = has_reduced_ || reduces;
  if (Opener* const opener = std::exchange(opener_, nullptr)) {
    opener->publish_first(phase, outgoing, elsewhere_);
    return static_cast<void>(std::ranges::fill(elsewhere_, nullptr));
  }
  const auto parts = [&](std::byte* message, std::size_t bytes, std::byte* elements) {
    const std::size_t head = can_bypass(phase, round) ? std::min(bytes, kFirstPiece) : bytes;
    return std::pair{std::span(message, head),
                     std::span(elements != nullptr ? elements : message + head, bytes - head)};
  };
  const auto send = [&](int member) {
    const auto [head, rest] = parts(outbox(phase, round, member), outgoing[member],
                                    elsewhere_[reduces ? member : index_]);
    link_.send(members_[member].rank, head.data(), head.size());
    link_.send_more(members_[member].rank, rest.data(), rest.size());
  };
  const auto receive = [&](int member) {
    const auto [head, rest] = parts(inbox(phase, round, member), incoming[member],
                                    reduces ? nullptr : elsewhere_[member]);
    link_.receive(members_[member].rank, head.data(), head.size());
    link_.receive(members_[member].rank, rest.data(), rest.size());
  };
  ticket(phase, round) = post(send, receive);
  std::ranges::fill(elsewhere_, nullptr);
}

}  // namespace mpx::detail
