#include "handshake/team_handshake.hpp"

#include <cstring>

namespace mpx::detail {

TeamHandshake::TeamHandshake(HostLink& link, TransportChannel& channel, Arena* arena,
                             std::uint64_t first_sequence)
    : link_(link),
      channel_(channel),
      head_(std::min(link.transport().max_unsized_bytes(), kLine + channel.slot_bytes())) {
  static_assert(sizeof(Preface) <= kLine);
  if (arena != nullptr) local_.emplace(*arena, first_sequence);
}

// Each starts with the next, so that they do not all send to one at once.
template <class Visit>
void TeamHandshake::for_each_peer(const Visit& visit) const {
  const auto size = static_cast<int>(channel_.members().size());
  for (int distance = 1; distance < size; ++distance) {
    const int member = (channel_.index() + distance) % size;
    visit(member, channel_.members()[member].rank);
  }
}

Header TeamHandshake::open(const Header& header) {
  opened_ = within_host(header);
  if (!opened_.is_clear()) return between_hosts(opened_, Phase::reduce, {}, {});
  channel_.open_with(*this);
  return opened_;
}

void TeamHandshake::publish_first(Phase phase, std::span<const std::size_t> outgoing,
                                  std::span<std::byte* const> elsewhere) {
  const Header merged = between_hosts(opened_, phase, outgoing, elsewhere);
  if (!merged.is_clear()) throw Stopped(merged);
}

// A message's tail is sent at once too, and received once its size is known. It is what does not
// fit in an unsized receive, or the elements that have stayed in the caller's buffer.
Header TeamHandshake::between_hosts(Header merged, Phase phase,
                                    std::span<const std::size_t> outgoing,
                                    std::span<std::byte* const> elsewhere) {
  const auto bytes_to = [&](int member) { return outgoing.empty() ? 0 : outgoing[member]; };
  const auto outbox = [&](int member) {
    return channel_.outbox(bytes_to(member) != 0 ? phase : Phase::reduce, 0, member) - kLine;
  };
  const auto inbox = [&](int member) { return channel_.inbox(phase, 0, member) - kLine; };
  const auto tail_to = [&](int member) {
    const std::size_t bytes = bytes_to(member);
    if (bytes >= kLeastBypass && elsewhere[member] != nullptr)
      return std::span(elsewhere[member], bytes - kFirstPiece);
    const std::size_t head = std::min(head_, kLine + bytes);
    return std::span(outbox(member) + head, kLine + bytes - head);
  };

  for_each_peer([&](int member, int rank) {
    const Preface preface{merged, bytes_to(member), tail_to(member).size()};
    std::memcpy(outbox(member), &preface, sizeof preface);
    if (preface.bytes != 0 && preface.bytes < kLeastBypass && elsewhere[member] != nullptr)
      std::memcpy(outbox(member) + kLine + kFirstPiece, elsewhere[member],
                  preface.bytes - kFirstPiece);
    link_.send(rank, outbox(member), kLine + preface.bytes - preface.tail);
    link_.receive(rank, inbox(member), head_);
  });
  const Link::Ticket heads = link_.post({});
  for_each_peer([&](int member, int rank) {
    const std::span tail = tail_to(member);
    link_.send_more(rank, tail.data(), tail.size());
  });
  const Link::Ticket tails = link_.post({});
  link_.wait(heads, {});

  for_each_peer([&](int member, int rank) {
    Preface preface{};
    std::memcpy(&preface, inbox(member), sizeof preface);
    if (preface.bytes > channel_.slot_bytes() || preface.tail > preface.bytes) {
      throw Error(ErrorCode::transport,
                  "a header from " + link_.group().locate(rank) + " was damaged in transit");
    }
    merged.merge(preface.header);
    link_.receive(rank, inbox(member) + kLine + preface.bytes - preface.tail, preface.tail);
  });
  merged.withdrawal.check();  // That rank receives no tail.
  link_.wait(std::max(tails, link_.post({})), {});
  return merged;
}

bool TeamHandshake::withdraw(std::chrono::nanoseconds timeout) noexcept try {
  const Preface news{{.withdrawal = {static_cast<std::uint64_t>(link_.group().rank) + 1}}, 0, 0};
  if (local_) local_->post(news.header);
  std::array<Transport::Send, kMostPeers> sends{};
  std::array<Transport::Receive, kMostPeers> unread{};
  std::size_t count = 0;
  for_each_peer([&](int member, int rank) {
    std::byte* const message = channel_.outbox(Phase::reduce, 0, member) - kLine;
    std::memcpy(message, &news, sizeof news);
    sends[count] = {rank, message, kLine};
    unread[count++] = {rank, channel_.inbox(Phase::reduce, 0, member) - kLine, head_};
  });
  Transport& transport = link_.transport();
  transport.wait(transport.post(std::span(sends).first(count), std::span(unread).first(count), {}),
                 {}, Transport::Deadline::clock::now() + grace_of(timeout));
  return true;
} catch (...) {
  return true;  // The peers still have their deadline.
}

}  // namespace mpx::detail
