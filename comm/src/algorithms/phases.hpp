// A reduce-scatter and an allgather among the members of a team, a round at a time. Direct exchange
// and the hierarchical algorithm are made of them. `chunks` are a round's, by owner.
#pragma once

#include "algorithms/algorithm.hpp"

namespace mpx::detail {

// Brings each member all contributions to the chunks of its owners. The caller sums them.
class ReduceScatter {
 public:
  ReduceScatter(Team& team, int ranks);

  // Starts a call. With `in_place`, this rank sends itself nothing, and its input is read instead.
  void begin(bool in_place);
  // Names the call's next contribution, in the order of the contract's tree.
  void expect(int member, Encoding encoding, int level = 0);

  // write(owner, chunk, to) writes this rank's contributions to a chunk, and returns their span.
  template <class Write>
  void send(std::size_t round, Chunks chunks, const Write& write) {
    for (int member = 0; member < team_.size(); ++member) {
      std::size_t& used = team_.outgoing[member] = 0;
      if (!contributes_ || (member == team_.index && in_place_)) continue;
      for (const int owner : team_.owners[member]) {
        if (chunks[owner].empty()) continue;
        std::byte* const slot = team_.channel->take(Phase::reduce, round, member);
        used += write(owner, chunks[owner], slot + used);
      }
    }
    publish(round, chunks);
  }

  // Waits for the contributions to the next of this rank's chunks.
  std::span<const Contribution> receive(std::size_t round, const Chunk& chunk);
  void release(std::size_t round);

 private:
  void publish(std::size_t round, Chunks chunks);

  Team& team_;
  bool in_place_ = false;
  bool contributes_ = false;
  std::vector<Contribution> contributions_;
  std::vector<std::size_t> read_;  // By member, how far into its slot.
};

// Brings each member's results to the others, for one call.
struct Allgather {
  // Where the results of this rank's owners go, one after another. Null if nobody reads any.
  [[nodiscard]] std::byte* take(std::size_t round, Chunks chunks) const;
  void send(std::size_t round, Chunks chunks) const;
  // Waits for a member's results. They stay until receive().
  [[nodiscard]] const std::byte* view(std::size_t round, int member) const;
  // Waits for the results of all other members, and writes them to the output.
  void receive(std::size_t round, Chunks chunks) const;

  Team& team;
  Payload& payload;
  Encoding encoding;
};

// Of the phases that the call has, with this many messages in each.
Cost cost_of_phases(const Call& call, const Resources& resources, std::size_t messages);

}  // namespace mpx::detail
