#include "channel/packing_channel.hpp"

#include <xxhash.h>

#include <cstring>
#include <numeric>

#include "mpx/error.hpp"
#include "reduce/lossless.hpp"

namespace mpx::detail {

PackingChannel::PackingChannel(Link& link, std::vector<Member> members, int places,
                               std::size_t slot_bytes, Packing& packing)
    : TransportChannel(link, std::move(members), places, slot_bytes),
      packing_(packing),
      exchanges_(reinterpret_cast<Exchange*>(
          link.allocate(2 * kDepth * this->members().size() * sizeof(Exchange)))),
      spare_(link.allocate(packed_bound(slot_bytes))) {}

PackingChannel::Exchange* PackingChannel::exchanges(Phase phase, std::size_t round) const {
  return exchanges_ + (round % kDepth * 2 + static_cast<std::size_t>(phase)) * members().size();
}

// `to` may be where `raw` is.
void PackingChannel::pack(std::span<const std::byte> raw, std::byte* to, Exchange& exchange) {
  const std::size_t bytes = std::min(raw.size(), pack_losslessly(raw, spare_));
  if (bytes < raw.size()) std::memcpy(to, spare_, bytes);
  exchange.message = bytes < raw.size() ? to : raw.data();
  const auto size = static_cast<std::uint32_t>(bytes);
  exchange.sent = {size, ~size, XXH3_64bits(exchange.message, bytes)};
}

void PackingChannel::publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
                             std::span<const std::size_t> incoming) {
  const auto of_others = [&](std::span<const std::size_t> bytes) {
    return std::reduce(bytes.begin(), bytes.end()) - bytes[index()];
  };
  packing_.count(std::max(of_others(outgoing), of_others(incoming)));
  if (!packing_.is_on()) return TransportChannel::publish(phase, round, outgoing, incoming);
  Exchange* const all = exchanges(phase, round);
  const Exchange* results = nullptr;  // All readers get the same, which this rank may view too.
  for (int member = 0; member < std::ssize(members()); ++member) {
    Exchange& exchange = all[member] = {};
    if (member == index()) continue;
    if (outgoing[member] != 0 && results != nullptr) {
      exchange = *results;
    } else if (outgoing[member] != 0) {
      pack({outbox(phase, round, member), outgoing[member]},
           slot(to_owners, round, phase == Phase::reduce ? member : index()), exchange);
      if (phase == Phase::gather) results = &exchange;
    }
    exchange.expected = incoming[member];
  }
  const Link::Ticket labels = post(
      [&](int member) {
        if (outgoing[member] != 0)
          link_.send_more(members()[member].rank, &all[member].sent, sizeof(Label));
      },
      [&](int member) {
        if (incoming[member] != 0)
          link_.receive(members()[member].rank, &all[member].received, sizeof(Label));
      });
  if (held_) post_messages();
  held_ = {phase, round, labels};
}

void PackingChannel::post_messages() {
  const Labelled held = *std::exchange(held_, std::nullopt);
  link_.wait(held.ticket, {});
  const Exchange* const all = exchanges(held.phase, held.round);
  ticket(held.phase, held.round) = post(
      [&](int member) {
        link_.send(members()[member].rank, all[member].message, all[member].sent.bytes);
      },
      [&](int member) {
        if (all[member].expected == 0) return;
        const Label& label = all[member].received;
        if (label.bytes != ~label.inverse || label.bytes == 0 || label.bytes > all[member].expected)
          throw_damaged(member);
        link_.receive(members()[member].rank, inbox(held.phase, held.round, member), label.bytes);
      });
}

void PackingChannel::post_if_held(Phase phase, std::size_t round) {
  if (held_ && held_->phase == phase && held_->round == round) post_messages();
}

const std::byte* PackingChannel::view(Phase phase, std::size_t round, int peer) {
  post_if_held(phase, round);
  const std::byte* const message = TransportChannel::view(phase, round, peer);
  Exchange& exchange = exchanges(phase, round)[peer];
  if (!packing_.is_on() || exchange.expected == 0) return message;
  const std::span raw(inbox(phase, round, peer), std::exchange(exchange.expected, 0));
  const std::size_t bytes = exchange.received.bytes;
  if (XXH3_64bits(message, bytes) != exchange.received.checksum) throw_damaged(peer);
  if (bytes == raw.size()) return message;
  std::memcpy(spare_, message, bytes);
  if (!unpack_losslessly({spare_, bytes}, raw)) throw_damaged(peer);
  return message;
}

void PackingChannel::release(Phase phase, std::size_t round) {
  post_if_held(phase, round);
  TransportChannel::release(phase, round);
}

void PackingChannel::throw_damaged(int member) const {
  throw Error(ErrorCode::transport, "a packed message from " +
                                        link_.group().locate(members()[member].rank) +
                                        " was damaged in transit");
}

}  // namespace mpx::detail
