#pragma once

#include "channel/channel.hpp"
#include "peer/peers.hpp"
#include "transport/link.hpp"

namespace mpx::detail {

// A channel between the GPUs of a host. A rank fills slots of its own region, and its peers'
// kernels read them there. Publishing is a barrier kernel.
//
// A round is viewed one turn after it is published, and its slots are filled again two turns after
// that. So a barrier lies between, and releasing has nothing to do.
class PeerChannel final : public Channel {
 public:
  static constexpr std::size_t slots(std::size_t members) { return kDepth * (members + 1); }

  PeerChannel(Peers& peers, Counters& counters, std::size_t slot_bytes)
      : peers_(peers), counters_(counters), slot_bytes_(slot_bytes) {}

  // The peers may still be reading the last call's slots.
  void begin(bool /*overwrite*/, Stream stream) override { peers_.barrier(stream_ = stream); }

  std::byte* take(Phase phase, std::size_t round, int owner) override {
    return slot(peers_.index(), phase, round, owner);
  }

  void publish(Phase /*phase*/, std::size_t /*round*/, std::span<const std::size_t> outgoing,
               std::span<const std::size_t> /*incoming*/) override {
    peers_.barrier(stream_);
    for (int peer = 0; peer < peers_.size(); ++peer) {
      if (peer != peers_.index() && outgoing[peer] != 0)
        count(counters_.within_host, 1, outgoing[peer]);
    }
  }

  const std::byte* view(Phase phase, std::size_t round, int peer) override {
    return slot(peer, phase, round, peers_.index());
  }

  void release(Phase /*phase*/, std::size_t /*round*/) override {}

 private:
  [[nodiscard]] std::byte* slot(int sender, Phase phase, std::size_t round, int owner) const {
    const std::size_t column = phase == Phase::reduce ? owner : peers_.size();
    return peers_.channel_of(sender) + (column * kDepth + round % kDepth) * slot_bytes_;
  }

  Peers& peers_;
  Counters& counters_;
  std::size_t slot_bytes_;
  Stream stream_;
};

}  // namespace mpx::detail
