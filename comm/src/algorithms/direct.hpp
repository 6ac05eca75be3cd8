#pragma once

#include <array>
#include <optional>
#include <vector>

#include "algorithms/local_exchange.hpp"
#include "algorithms/rounds.hpp"
#include "channel/channel.hpp"
#include "message/payload.hpp"
#include "topology/topology.hpp"

namespace mpx::detail {

// Direct exchange: slices go to their owners and are reduced there, and are gathered from them.
// An allreduce runs both phases, a reduce_scatter the first, and an allgather the second. The
// stages work on different rounds, so that a rank seldom waits for a message.
//
// Over a hierarchical topology it is the two-level algorithm. Only proxies then deal with owners,
// and the same two phases run around these within each host.
class Direct {
 public:
  struct Routes {
    Channel& partners;
    Channel* neighbours;        // Null if this rank is alone on its host.
    std::size_t message_bytes;  // The same on all ranks.
    // Whether a broadcast is spread over all ranks first, so that the root sends each byte once.
    bool relay;
  };
  Direct(Payload& payload, const Topology& topology, const Routes& routes);

  void reserve() { rounds_.reserve(message_bytes_); }
  void run();

  // Gives every rank the status of all, with one message for each neighbour and each partner.
  void share_status();

  // How many terms a slot must hold.
  static std::size_t most_terms_of_a_host(const Topology& topology);

 private:
  void choose_terms();
  void contribute(std::size_t round);
  std::size_t write_terms(const Chunk& chunk, int owner, std::span<const Contribution> inputs,
                          std::byte* slot);
  void produce(std::size_t round);
  void read_terms(std::size_t round, const Chunk& own);
  void collect(std::size_t round);

  [[nodiscard]] Form form_of(const Subtree& term) const {
    return term.ranks > 1 || call_.lossy() ? summed_form_ : &Segment::in;
  }
  // Whether this rank's own slices are reduced from its input, with no message.
  [[nodiscard]] bool reads_own_input() const { return !neighbours_ && !call_.lossy(); }
  [[nodiscard]] int partner_on(int host) const {
    return topology_.index_of_peer(topology_.proxy(host, call_.rank));
  }

  Payload& payload_;
  const Call& call_;
  const Topology& topology_;
  Channel& channel_;
  std::optional<LocalExchange> neighbours_;
  std::size_t message_bytes_;
  bool relay_;
  int index_;  // Among the partners.
  Rounds rounds_;

  // Subtrees of at least 2, 3 and 4 ranks; whole hosts; and a broadcast's root.
  std::array<std::vector<Subtree>, 3> subtrees_;
  std::vector<Subtree> hosts_;
  Subtree root_;

  bool reduce_phase_ = false;
  bool gather_phase_ = false;
  Form summed_form_ = nullptr;
  Form result_form_ = nullptr;
  std::span<const Subtree> terms_;
  std::vector<Subtree> own_terms_;  // Those of this host.
  std::vector<Contribution> contributions_;
  // These are by partner.
  std::vector<std::size_t> outgoing_;
  std::vector<std::size_t> incoming_;
  std::vector<const std::byte*> results_;  // By duty.
};

}  // namespace mpx::detail
