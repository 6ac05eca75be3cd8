#pragma once

#include <optional>

#include "channel/packing.hpp"
#include "channel/transport_channel.hpp"

namespace mpx::detail {

// A channel over a transport that packs its messages losslessly, in the calls that Packing names.
//
// A transport wants the size of a message at both ends. So publish() sends each message's label,
// and the message follows behind the next labels. The link then carries one round's messages while
// the next round's labels are read.
class PackingChannel final : public TransportChannel {
 public:
  PackingChannel(Link& link, std::vector<Member> members, int places, std::size_t slot_bytes,
                 Packing& packing);

  [[nodiscard]] bool can_bypass(Phase phase, std::size_t round) const override {
    return !packing_.is_on() && TransportChannel::can_bypass(phase, round);
  }
  void publish(Phase phase, std::size_t round, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> incoming) override;
  const std::byte* view(Phase phase, std::size_t round, int peer) override;
  void release(Phase phase, std::size_t round) override;

 private:
  // A message that packing would not shorten travels raw, and its label has its own size.
  struct Label {
    std::uint32_t bytes;
    std::uint32_t inverse;  // Of `bytes`.
    std::uint64_t checksum;
  };
  // What goes to one member in one round of a phase, and what comes from it.
  struct Exchange {
    Label sent;
    Label received;
    const std::byte* message;
    std::size_t expected;  // Raw bytes, until they have been unpacked.
  };
  struct Labelled {
    Phase phase;
    std::size_t round;
    Link::Ticket ticket;
  };

  [[nodiscard]] Exchange* exchanges(Phase phase, std::size_t round) const;
  void pack(std::span<const std::byte> raw, std::byte* to, Exchange& exchange);
  void post_messages();
  void post_if_held(Phase phase, std::size_t round);
  [[noreturn]] void throw_damaged(int member) const;

  Packing& packing_;
  Exchange* exchanges_;
  std::byte* spare_;
  std::optional<Labelled> held_;  // The round whose messages have not been posted.
};

}  // namespace mpx::detail
