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
#include "message/rounds.hpp"

namespace mpx::detail {
namespace {

class Direct final : public CollectiveAlgorithm {
 public:
  explicit Direct(Resources& resources)
      : resources_(resources),
        rounds_(resources.topology.size(), /*stages=*/3, resources.message_bytes),
        scatter_(resources.peers, resources.topology.size()) {}

  std::optional<Cost> cost(const Call& call) override {
    return cost_of_phases(call, resources_, call.size - 1);
  }

  void reserve(const Call& call) override { rounds_.reserve(call); }

  Outcome run(const Call& call) override {
    const bool relays =
        call.collective == Collective::broadcast && call.size > 2 && !resources_.all_share_memory;
    resources_.peers.begin(can_overwrite(call), call.stream);
    if (call.reduces() || relays) return reduce(call);
    allgather(call);
    return {};
  }

 private:
  // Whether a result is laid out as the chunks that it is made from.
  static bool can_overwrite(const Call& call) {
    const auto same_width = [](const Segment& s) { return width(s.in) == width(s.out); };
    return call.collective == Collective::allreduce && !call.lossy() &&
           std::ranges::all_of(call.segments, same_width);
  }

  Outcome reduce(const Call& call) {
    Payload payload(call, resources_.workspace);
    const bool gathers = call.collective != Collective::reduce_scatter;
    const Encoding sent = call.on_wire(Encoding::input);
    const Allgather results{resources_.peers, payload, call.on_wire(Encoding::output)};
    scatter_.begin(/*in_place=*/!call.lossy());
    for (int rank = 0; rank < call.size; ++rank) {
      if (call.contributes(rank)) scatter_.expect(rank, sent);
    }

    const auto scatter = [&](std::size_t round, Chunks chunks) {
      scatter_.send(round, chunks, [&](int owner, const Chunk& chunk, std::byte* to) {
        call.lossy() ? payload.sum_for(owner, chunk, std::array{Contribution()}, to)
                     : payload.pack(chunk, to);
        return message_span(chunk, sent);
      });
    };
    const auto sum = [&](std::size_t round, Chunks chunks) {
      const std::span inputs = scatter_.receive(round, chunks[call.rank]);
      payload.reduce(chunks[call.rank], inputs, gathers ? results.take(round, chunks) : nullptr);
      scatter_.release(round);
      if (gathers) results.send(round, chunks);
    };
    const auto gather = [&](std::size_t round, Chunks chunks) {
      if (gathers) results.receive(round, chunks);
    };
    rounds_.run(call, call.reduction_cut(), {sent, sent, gathers ? results.encoding : sent},
                scatter, sum, gather);
    return {.flag_is_partial = !gathers};
  }

  void allgather(const Call& call) {
    Payload payload(call, resources_.workspace);
    const Allgather results{resources_.peers, payload, call.on_wire(Encoding::narrower)};
    const auto share = [&](std::size_t round, Chunks chunks) {
      payload.share(chunks[call.rank], results.take(round, chunks), /*to_output=*/true);
      results.send(round, chunks);
    };
    const auto gather = [&](std::size_t round, Chunks chunks) { results.receive(round, chunks); };
    rounds_.run(call, Cut::slices, only(results.encoding), share, gather);
  }

  Resources& resources_;
  Rounds rounds_;
  ReduceScatter scatter_;
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_direct(Resources& resources) {
  return resources.topology.hierarchical() ? nullptr : std::make_unique<Direct>(resources);
}

}  // namespace mpx::detail
