// An allgather and a reduce-scatter among the members of a team, a round at a time. Direct exchange
// and the hierarchical algorithm are made of them.
#pragma once

#include "algorithms/algorithm.hpp"
#include "message/rounds.hpp"

namespace mpx::detail {

// Brings each member's results to the others, for one call. In a reduce_scatter it does nothing.
struct Allgather {
  // Where the results of this rank's owners go, one after another. Null if nobody reads them there.
  [[nodiscard]] std::byte* take(Round round) const;
  void send(Round round) const;
  // take() and send(), where the result is this rank's own input.
  void share(Round round) const;
  // Waits for the results of all other members, and writes them to the output.
  void receive(Round round) const;
  // The same, and sends them and this rank's own on to the team below.
  void pass_down(Round round, const Allgather& below) const;

  [[nodiscard]] std::size_t bytes_of(int member, Round round) const;
  // Where a member's results lie in the output, if they travel straight from and to there.
  [[nodiscard]] std::byte* in_output(int member, Round round) const;

  Team& team;
  Payload& payload;
  Encoding encoding;
  bool may_bypass = false;  // For a team whose members each have one owner, and pass nothing down.
  Channel* channel =
      payload.call().collective != Collective::reduce_scatter ? team.channel.get() : nullptr;
};

// Brings each member all contributions to the chunks of its owners.
class ReduceScatter {
 public:
  ReduceScatter(Team& team, int ranks) : team_(team), read_(team.size()) {
    contributions_.reserve(ranks);
  }

  // Starts a call. With `in_place`, this rank sends itself nothing, and its input is read instead.
  void begin(bool in_place);
  // Names the call's next contribution, in the order of the contract's tree.
  void expect(const Contribution& contribution);

  // write(route, to) writes this rank's contributions to an owner's chunk, and returns their span.
  template <class Write>
  void send(Round round, const Write& write) {
    std::ranges::fill(team_.outgoing, 0);
    for (const Team::Route route : team_.routes) {
      if (!contributes_ || (route.member == team_.index && in_place_)) continue;
      if (round.chunks[route.owner].empty()) continue;
      std::size_t& used = team_.outgoing[route.member];
      used += write(route, team_.channel->take(Phase::reduce, round.index, route.member) + used);
    }
    publish(round);
  }
  // The same, where this rank's contribution is its input.
  void send_input(Round round, Payload& payload, Encoding encoding);

  // Waits for the contributions to the chunk of the next of this rank's owners.
  std::span<const Contribution> receive(Round round, int owner);
  void release(Round round);
  // receive() and release() for this rank's own chunk. The sum goes to the output and to `results`.
  void sum(Round round, const Allgather& results);

 private:
  void publish(Round round);

  Team& team_;
  bool in_place_ = false;
  bool contributes_ = false;
  std::vector<Contribution> contributions_;
  std::vector<std::size_t> read_;  // By member, how far into its slot.
};

// The cost of the call's phases, with this many messages in each.
Cost cost_of_phases(const Call& call, const Resources& resources, std::size_t messages);

}  // namespace mpx::detail
