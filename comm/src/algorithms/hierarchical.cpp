// The hierarchical algorithm, for a call of any size on several hosts with several ranks.
//
// Each element has an owner, and on every host one rank is that owner's proxy. An allreduce is a
// reduce-scatter within each host and one between hosts, and then the two allgathers in reverse:
//
//   1. scatter_locally   each rank sends each local proxy the chunks of its owners
//   2. scatter           a proxy sums what it may, and sends that to the owner
//   3. sum               the owner finishes the sum, and sends the result to its proxies
//   4. gather            a proxy passes the results on to its host
//   5. gather_locally    each rank copies them to its output
//
// A reduce_scatter stops after the sum. An allgather starts with it, from the owner's input alone.
// A broadcast goes as an allreduce of one input. The stages work on different rounds.
//
// A proxy may sum only a subtree of the contract's tree, which is an aligned run of 2^k ranks. Its
// sum crosses in the accumulator's type, unless its inputs are shorter. So no placement of ranks
// sends more between hosts than direct exchange would. A lossy wire sums the whole host.
#include "algorithms/phases.hpp"

namespace mpx::detail {
namespace {

class Hierarchical final : public CollectiveAlgorithm {
 public:
  explicit Hierarchical(Resources& resources)
      : resources_(resources),
        topology_(resources.topology),
        rounds_(topology_.size(), /*stages=*/5, resources.message_bytes),
        local_(resources.local, topology_.size()),
        remote_(resources.peers, topology_.size()),
        subtrees_{topology_.subtrees(2), topology_.subtrees(3),
                  topology_.subtrees(kAlwaysWorthSumming)} {
    for (int host = 0; host < topology_.hosts(); ++host)
      hosts_.push_back({.host = host, .ranks = static_cast<int>(topology_.ranks_on(host).size())});
    own_subtrees_.reserve(topology_.local_ranks().size());
  }

  // Each phase has a message to each other host, and a hop within this one.
  std::optional<Cost> cost(const Call& call) override {
    return cost_of_phases(call, resources_, topology_.hosts());
  }

  void reserve(const Call& call) override { rounds_.reserve(call); }

  Outcome run(const Call& call) override {
    Payload payload(call, resources_.workspace);
    const bool scatters = call.reduces() || call.collective == Collective::broadcast;
    const Encoding result = call.on_wire(scatters ? Encoding::output : Encoding::narrower);
    const Encoding summed = call.reduces() ? call.on_wire(Encoding::partial) : Encoding::input;
    const bool gathers = call.collective != Collective::reduce_scatter;
    const Allgather remote_results{resources_.peers, payload, result};
    const Allgather local_results{resources_.local, payload, result};
    resources_.peers.begin(/*overwrite=*/false, call.stream);
    resources_.local.begin(/*overwrite=*/false, call.stream);

    const auto scatter_locally = [&](Round round) {
      local_.send_input(round, payload, Encoding::input);
    };
    const auto scatter = [&](Round round) {
      remote_.send(round, [&](int owner, std::byte* to) {
        return write_subtrees(payload, owner, round.chunks[owner], local_.receive(round, owner),
                              to);
      });
      local_.release(round);
    };
    const auto sum = [&](Round round) { remote_.sum(round, remote_results); };
    const auto share = [&](Round round) { remote_results.share(round); };
    const auto gather = [&](Round round) {
      pass_on(round, remote_results, local_results);
      remote_results.receive(round);
    };
    const auto gather_locally = [&](Round round) { local_results.receive(round); };
    if (!scatters) {
      rounds_.run(call, Cut::slices, only(result), share, gather, gather_locally);
      return {};
    }
    expect_contributions(call);
    rounds_.run(call, call.reduction_cut(), {Encoding::input, summed, gathers ? result : summed},
                scatter_locally, scatter, sum, gather, gather_locally);
    return {.flag_is_partial = !gathers};
  }

 private:
  static Encoding encoding_of(const Call& call, const Subtree& subtree) {
    return call.on_wire(subtree.ranks > 1 ? Encoding::partial : Encoding::input);
  }

  std::span<const Subtree> subtrees_of(const Call& call) {
    if (!call.reduces()) return {&(root_ = {topology_.host_of(call.root)}), 1};
    if (call.lossy()) return hosts_;
    const std::size_t inputs = call.bytes(Encoding::input);
    const std::size_t sums = call.bytes(Encoding::partial);
    return subtrees_[sums <= 2 * inputs ? 0 : sums <= 3 * inputs ? 1 : 2];
  }

  void expect_contributions(const Call& call) {
    local_.begin(/*in_place=*/true);
    for (const int rank : topology_.local_ranks()) {
      if (call.contributes(rank)) local_.expect(topology_.local_rank_of(rank), Encoding::input);
    }
    remote_.begin(/*in_place=*/topology_.local_ranks().size() == 1 && !call.lossy());
    own_subtrees_.clear();
    for (const Subtree& subtree : subtrees_of(call)) {
      remote_.expect(topology_.index_of_peer(topology_.proxy(subtree.host, call.rank)),
                     encoding_of(call, subtree), subtree.level);
      if (subtree.host == topology_.host()) own_subtrees_.push_back(subtree);
    }
  }

  // From this host's inputs to what it sends the owner. Returns the span of that.
  std::size_t write_subtrees(Payload& payload, int owner, const Chunk& chunk,
                             std::span<const Contribution> inputs, std::byte* to) const {
    std::size_t used = 0;
    for (const Subtree& subtree : own_subtrees_) {
      const std::span leaves = inputs.subspan(subtree.first, subtree.ranks);
      const Encoding encoding = encoding_of(payload.call(), subtree);
      if (encoding != Encoding::input) {
        payload.sum_for(owner, chunk, leaves, to + used);
      } else if (leaves[0].message != nullptr) {
        payload.copy(to + used, leaves[0].message, message_bytes(chunk, encoding));
      } else {
        payload.pack(chunk, to + used);
      }
      used += message_span(chunk, encoding);
    }
    return used;
  }

  void pass_on(Round round, const Allgather& from, const Allgather& to) const {
    std::byte* message = to.take(round);
    for (const int owner : topology_.proxied()) {
      const Chunk& chunk = round.chunks[owner];
      if (message == nullptr || chunk.empty()) continue;
      const std::byte* result =
          from.channel->view(Phase::gather, round.index, topology_.index_of_peer(owner));
      to.payload.copy(message, result, message_bytes(chunk, to.encoding));
      message += message_span(chunk, to.encoding);
    }
    to.send(round);
  }

  Resources& resources_;
  const Topology& topology_;
  Rounds rounds_;
  ReduceScatter local_;
  ReduceScatter remote_;
  // Subtrees of at least 2, 3 and 4 ranks; whole hosts; and a broadcast's root.
  std::array<std::vector<Subtree>, 3> subtrees_;
  std::vector<Subtree> hosts_;
  Subtree root_;
  std::vector<Subtree> own_subtrees_;  // The call's, on this host.
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_hierarchical(Resources& resources) {
  return resources.topology.hierarchical() ? std::make_unique<Hierarchical>(resources) : nullptr;
}

}  // namespace mpx::detail
