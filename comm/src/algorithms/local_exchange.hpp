#pragma once

#include <span>
#include <vector>

#include "channel/channel.hpp"
#include "message/payload.hpp"
#include "topology/topology.hpp"

namespace mpx::detail {

// The two phases within a host: inputs go to their proxies, and results come back from them. A
// slot holds a message for each of a proxy's duties. `chunks` are a round's, by owner.
class LocalExchange {
 public:
  LocalExchange(Payload& payload, const Topology& topology, Channel& channel);

  void begin();

  void send_inputs(std::size_t round, std::span<const Chunk> chunks);
  // Each neighbour's input for the next of this rank's duties. This rank's own is not a message.
  std::span<const Contribution> next_inputs(std::size_t round, const Chunk& chunk);
  void release_inputs(std::size_t round);

  // `results` are the messages of this rank's duties.
  void send_results(std::size_t round, std::span<const Chunk> chunks,
                    std::span<const std::byte* const> results, Form form);
  void take_results(std::size_t round, std::span<const Chunk> chunks, Form form);

  void share_status();

 private:
  [[nodiscard]] bool contributes(int neighbour) const;
  [[nodiscard]] std::size_t slot_use(int neighbour, std::span<const Chunk> chunks, Form form) const;

  Payload& payload_;
  const Call& call_;
  const Topology& topology_;
  Channel& channel_;
  int index_;
  int size_;
  std::size_t read_ = 0;  // How far into this round's inputs.
  // These are by neighbour.
  std::vector<std::size_t> outgoing_;
  std::vector<std::size_t> incoming_;
  std::vector<Contribution> inputs_;
};

}  // namespace mpx::detail
