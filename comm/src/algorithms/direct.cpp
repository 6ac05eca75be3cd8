// Direct exchange, also called two-shot, for a call of any size on a flat topology.
//
// Each element has an owner. An allreduce is a reduce-scatter and then an allgather:
//
//   1. scatter   each rank sends each owner its chunk of the input, in the input's type
//   2. sum       the owner sums the n chunks in rank order, rounds once, and sends out the result
//   3. gather    each rank copies the results to its output
//
// A reduce_scatter stops after the sum. An allgather starts with it, from the owner's input alone.
// Over a transport a broadcast goes as an allreduce of one input, so that its root sends each byte
// once. On a lossy wire, chunks and results travel as codes.
//
// The bytes of a ring, in two hops. A call is cut into rounds, and the stages work on different
// rounds, so that a rank seldom waits for a message.
#include <algorithm>

#include "algorithms/phases.hpp"

namespace mpx::detail {
namespace {

class Direct final : public CollectiveAlgorithm {
 public:
  explicit Direct(Resources& resources)
      : resources_(resources),
        rounds_(resources.topology.size(), /*stages=*/3, resources.message_bytes),
        inputs_(resources.peers, resources.topology.size()) {}

  std::optional<Cost> cost(const Call& call) override {
    return cost_of_phases(call, resources_, call.size - 1);
  }

  void reserve(const Call& call) override { rounds_.reserve(call); }

  Header start(const Call& call, Handshake& handshake, const Header& header) override {
    return resources_.open(call, handshake, header);
  }

  Outcome run(const Call& call) override {
    const bool relays =
        call.collective == Collective::broadcast && call.size > 2 && !resources_.all_share_memory;
    const bool scatters = call.reduces() || relays;
    const Encoding sent = call.on_wire(Encoding::input);
    const Encoding result = call.on_wire(scatters ? Encoding::output : Encoding::narrower);
    Payload payload(call, resources_.workspace);
    const Allgather results{resources_.peers, payload, result, /*may_bypass=*/true};
    resources_.peers.begin(can_overwrite(call), call.stream);

    const auto scatter = [&](Round round) { inputs_.send_input(round, payload, sent); };
    const auto sum = [&](Round round) { inputs_.sum(round, results); };
    const auto share = [&](Round round) { results.share(round); };
    const auto gather = [&](Round round) { results.receive(round); };
    if (!scatters) {
      rounds_.run(call, Cut::slices, only(result), share, gather);
      return {};
    }
    inputs_.begin(/*in_place=*/!call.lossy());
    for (int rank = 0; rank < call.size; ++rank) {
      if (call.contributes(rank)) inputs_.expect({.encoding = sent, .sender = rank});
    }
    const bool gathers = call.collective != Collective::reduce_scatter;
    rounds_.run(call, call.reduction_cut(), {sent, sent, gathers ? result : sent}, scatter, sum,
                gather);
    return {.flag_is_partial = !gathers};
  }

 private:
  // Whether a result is laid out as the chunks that it is made from.
  static bool can_overwrite(const Call& call) {
    const auto same_width = [](const Segment& s) { return width(s.in) == width(s.out); };
    return call.collective == Collective::allreduce && !call.lossy() &&
           std::ranges::all_of(call.segments, same_width);
  }

  Resources& resources_;
  Rounds rounds_;
  ReduceScatter inputs_;
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_direct(Resources& resources) {
  return resources.topology.hierarchical() ? nullptr : std::make_unique<Direct>(resources);
}

}  // namespace mpx::detail
