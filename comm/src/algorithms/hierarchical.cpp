// The hierarchical algorithm, for a call of any size on hosts with several ranks, or on many hosts.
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
// Many hosts form groups, and in each group one of the hosts' proxies is the group's. Stages 2 and
// 4 then run twice: within each group, and between the groups.
//
// A reduce_scatter stops after the sum. An allgather starts with it, from the owner's input alone.
// A broadcast goes as an allreduce of one input. The stages work on different rounds.
//
// A proxy may sum only a subtree of the contract's tree, which is an aligned run of 2^k ranks. Its
// sum crosses in the accumulator's type, unless its inputs are shorter. So without groups, no
// placement of ranks sends more between hosts than direct exchange would. A lossy wire sums the
// whole host, and a group sums its hosts' codes as the owner would have, so groups change none of
// its bits either.
#include "algorithms/phases.hpp"

namespace mpx::detail {
namespace {

// One reduce-scatter over the network: between hosts, or between groups.
struct Tier {
  Tier(const Topology& hosts_or_groups, Team& ranks, std::vector<Subtree> on_a_lossy_wire)
      : units(hosts_or_groups),
        team(ranks),
        sums(team, units.size()),
        exact{units.subtrees(2), units.subtrees(3), units.subtrees(kAlwaysWorthSumming)},
        lossy(std::move(on_a_lossy_wire)) {
    own.reserve(units.local_ranks().size());
  }

  std::span<const Subtree> subtrees_of(const Call& call) {
    if (!call.reduces()) return {&(root = {units.host_of(call.root)}), 1};
    if (call.lossy()) return lossy;
    const std::size_t inputs = call.bytes(Encoding::input);
    const std::size_t partials = call.bytes(Encoding::partial);
    return exact[partials <= 2 * inputs ? 0 : partials <= 3 * inputs ? 1 : 2];
  }

  const Topology& units;
  Team& team;
  ReduceScatter sums;
  std::array<std::vector<Subtree>, 3> exact;  // Subtrees of at least 2, 3 and 4 ranks.
  std::vector<Subtree> lossy;
  Subtree root;                   // A broadcast's.
  std::vector<Contribution> own;  // What this rank's unit sends in the call.
};

class Hierarchical final : public CollectiveAlgorithm {
 public:
  explicit Hierarchical(Resources& resources)
      : resources_(resources),
        topology_(resources.topology),
        rounds_(topology_.size(), /*stages=*/topology_.grouped() ? 7 : 5, resources.message_bytes),
        local_(resources.local, topology_.size()),
        hosts_(topology_, topology_.grouped() ? resources.group : resources.peers,
               topology_.whole_hosts()) {
    if (topology_.grouped())
      groups_.emplace(topology_.top(), resources.peers, topology_.runs_of_hosts());
  }

  // Each phase has a message to each other host or group, and a hop within this host. The last
  // group may be smaller, so all ranks count the first.
  std::optional<Cost> cost(const Call& call) override {
    const Topology& top = topology_.top();
    const std::size_t in_group = top.ranks_on(0).size() / topology_.ranks_on(0).size();
    return cost_of_phases(call, resources_, top.hosts() + in_group - 1);
  }

  void reserve(const Call& call) override { rounds_.reserve(call); }

  Header start(const Call& call, Handshake& handshake, const Header& header) override {
    return resources_.open(call, handshake, header);
  }

  Outcome run(const Call& call) override {
    Payload payload(call, resources_.workspace);
    const bool scatters = call.reduces() || call.collective == Collective::broadcast;
    const bool gathers = call.collective != Collective::reduce_scatter;
    const Encoding result = call.on_wire(scatters ? Encoding::output : Encoding::narrower);
    const Allgather results{resources_.peers, payload, result};
    const Allgather group_results{resources_.group, payload, result};
    const Allgather local_results{resources_.local, payload, result};
    for (const Team* team : {&resources_.peers, &resources_.group, &resources_.local})
      team->begin(/*overwrite=*/false, call.stream);

    const auto scatter_locally = [&](Round round) {
      local_.send_input(round, payload, Encoding::input);
    };
    const auto scatter = [&](Round round) { pass_up(round, payload, local_, hosts_); };
    const auto scatter_groups = [&](Round round) {
      pass_up(round, payload, hosts_.sums, *groups_);
    };
    const auto sum = [&](Round round) { (groups_ ? *groups_ : hosts_).sums.sum(round, results); };
    const auto share = [&](Round round) { results.share(round); };
    const auto gather_groups = [&](Round round) { results.pass_down(round, group_results); };
    const auto gather = [&](Round round) {
      (groups_ ? group_results : results).pass_down(round, local_results);
    };
    const auto gather_locally = [&](Round round) { local_results.receive(round); };
    if (!scatters) {
      groups_ ? rounds_.run(call, Cut::slices, only(result), share, gather_groups, gather,
                            gather_locally)
              : rounds_.run(call, Cut::slices, only(result), share, gather, gather_locally);
      return {};
    }

    expect_contributions(call);
    const Encoding summed = !call.reduces() ? Encoding::input
                            : groups_       ? Encoding::partial
                                            : call.on_wire(Encoding::partial);
    const Encodings all = {Encoding::input, summed, gathers || call.lossy() ? result : summed};
    groups_ ? rounds_.run(call, call.reduction_cut(), all, scatter_locally, scatter, scatter_groups,
                          sum, gather_groups, gather, gather_locally)
            : rounds_.run(call, call.reduction_cut(), all, scatter_locally, scatter, sum, gather,
                          gather_locally);
    return {.flag_is_partial = !gathers};
  }

 private:
  void expect_contributions(const Call& call) {
    local_.begin(/*in_place=*/true);
    for (const int rank : topology_.local_ranks()) {
      if (call.contributes(rank)) local_.expect({.sender = topology_.local_rank_of(rank)});
    }
    hosts_.sums.begin(/*in_place=*/topology_.local_ranks().size() == 1 && !call.lossy());
    expect_subtrees(call, hosts_);
    if (!groups_) return;
    groups_->sums.begin(/*in_place=*/false);
    expect_subtrees(call, *groups_);
  }

  void expect_subtrees(const Call& call, Tier& tier) const {
    const bool of_hosts = &tier == &hosts_;
    const Topology& units = tier.units;
    tier.own.clear();
    for (const Subtree& subtree : tier.subtrees_of(call)) {
      const int sender = of_hosts && groups_
                             ? topology_.place_in_own_group(subtree.host)
                             : units.index_of_peer(units.proxy(subtree.host, call.rank));
      if (sender < 0) continue;
      const Encoding exact = subtree.ranks > 1 ? Encoding::partial : Encoding::input;
      const Contribution term{.encoding = !call.lossy() ? exact
                                          : of_hosts    ? Encoding::coded
                                                        : Encoding::partial,
                              .level = subtree.level,
                              .sender = sender,
                              .ranks = subtree.ranks};
      tier.sums.expect(term);
      if (subtree.host == units.host()) tier.own.push_back(term);
    }
  }

  // Sums what has come from below as far as it may, and sends that on toward its owners.
  static void pass_up(Round round, Payload& payload, ReduceScatter& below, Tier& tier) {
    tier.sums.send(round, [&](Team::Route route, std::byte* to) {
      const Chunk& chunk = round.chunks[route.owner];
      std::span<const Contribution> inputs = below.receive(round, route.owner);
      std::size_t used = 0;
      for (const Contribution& term : tier.own) {
        std::size_t count = 0;
        for (int ranks = 0; ranks < term.ranks;) ranks += inputs[count++].ranks;
        payload.forward(route.owner, chunk, inputs.first(count), term.encoding, to + used);
        inputs = inputs.subspan(count);
        used += message_span(chunk, term.encoding);
      }
      return used;
    });
    below.release(round);
  }

  Resources& resources_;
  const Topology& topology_;
  Rounds rounds_;
  ReduceScatter local_;
  Tier hosts_;
  std::optional<Tier> groups_;
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_hierarchical(Resources& resources) {
  return resources.topology.hierarchical() ? std::make_unique<Hierarchical>(resources) : nullptr;
}

}  // namespace mpx::detail
