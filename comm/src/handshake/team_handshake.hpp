#pragma once

#include <optional>

#include "channel/transport_channel.hpp"
#include "handshake/shm_handshake.hpp"

namespace mpx::detail {

// The handshake among few hosts. It takes the ways that a call's data takes: through shared memory
// within a host, and then in one message to each remote peer. That message has no fixed size, so a
// call's first round travels in it, and checking the arguments costs no hop.
//
// Each rank sends and receives one such message whatever its call, into slots that any fits in. So
// ranks that disagree still match, and only drop what they have received.
class TeamHandshake final : public Handshake, TransportChannel::Opener {
 public:
  static constexpr std::size_t kMostPeers = 64;
  // What a transport's max_unsized_bytes() must reach.
  static constexpr std::size_t kLeastHead = 512;

  // `arena` is the host's, or null if each rank counts as a host.
  TeamHandshake(HostLink& link, TransportChannel& channel, Arena* arena,
                std::uint64_t first_sequence);

  Header exchange(const Header& header) override {
    return between_hosts(within_host(header), Phase::reduce, {}, {});
  }
  Header open(const Header& header) override;
  bool withdraw(std::chrono::nanoseconds timeout) noexcept override;

 private:
  // Below this size, copying the elements is faster than sending them in a separate part.
  static constexpr std::size_t kLeastBypass = 32 << 10;

  // The line in front of a message.
  struct Preface {
    Header header;
    std::uint64_t bytes;  // Of the message.
    std::uint64_t tail;   // How many of them follow in a second part.
  };

  Header within_host(const Header& header) { return local_ ? local_->exchange(header) : header; }
  Header between_hosts(Header merged, Phase phase, std::span<const std::size_t> outgoing,
                       std::span<std::byte* const> elsewhere);
  void publish_first(Phase phase, std::span<const std::size_t> outgoing,
                     std::span<std::byte* const> elsewhere) override;
  template <class Visit>
  void for_each_peer(const Visit& visit) const;

  HostLink& link_;
  TransportChannel& channel_;
  std::optional<ShmHandshake> local_;
  std::size_t head_;  // How much of a preface and its message one unsized receive takes.
  Header opened_;
};

}  // namespace mpx::detail
