// The peer kernel, for a call on the exact wire among the GPUs of one host.
//
// It is one-shot for a small call and otherwise direct exchange, as one kernel that also shares the
// flag and writes the result. peer/cuda/collective.cuh has it.
#include "algorithms/algorithm.hpp"
#include "peer/peers.hpp"

namespace mpx::detail {
namespace {

class Peer final : public CollectiveAlgorithm {
 public:
  explicit Peer(Resources& resources) : resources_(resources) {}

  std::optional<Cost> cost(const Call& call) override {
    return call.lossy() ? std::nullopt : std::optional<Cost>(0);
  }

  [[nodiscard]] bool reports() const override { return true; }

  Outcome run(const Call& call) override {
    Traffic& traffic = resources_.link.counters().within_host;
    advance(traffic.bytes, resources_.gpus->run(call, resources_.report));
    advance(traffic.messages, call.size - 1);
    return {};
  }

 private:
  Resources& resources_;
};

}  // namespace

std::unique_ptr<CollectiveAlgorithm> make_peer(Resources& resources) {
  if (resources.gpus == nullptr || resources.topology.hierarchical()) return nullptr;
  return std::make_unique<Peer>(resources);
}

}  // namespace mpx::detail
