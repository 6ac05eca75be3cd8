#include "peer/peers.hpp"

#include <algorithm>

#include "message/message.hpp"

namespace mpx::detail {
namespace {

constexpr std::chrono::nanoseconds kSelfTestLimit = std::chrono::seconds(10);
constexpr std::size_t kSmallestSlot = 512;

}  // namespace

std::string Peers::connect(Control& control, const Needs& needs) {
  const Group& group = control.group();
  for (int rank = 0; rank < group.size; ++rank) {
    const auto ranks = std::ranges::count(group.host_indices, group.host_indices[rank]);
    if (ranks > kMostPeers) {
      return group.hosts[rank] + " has " + std::to_string(ranks) +
             " ranks, and the kernels take up to " + std::to_string(kMostPeers);
    }
  }
  GpuIdentity own;
  const Fault unknown = attempt([&] {
    own = identify_gpu(kernels_.device());
    test_memory_ = kernels_.allocate(kTestBytes);
    test_heartbeat_ = kernels_.allocate_heartbeat();
  });
  if (const Fault any = control.compare({{}, unknown})) return any->what();
  const std::vector<GpuIdentity> gpus = control.gather(own);

  // All blocks that wait must be resident at once.
  std::size_t blocks = needs.collectives ? tuning_.peer_blocks : 1;
  for (int rank = 0; rank < group.size; ++rank) {
    std::vector<int> sharing;
    for (int other = 0; other < group.size; ++other) {
      if (group.host_indices[other] == group.host_indices[rank] &&
          gpus[other].uuid == gpus[rank].uuid)
        sharing.push_back(other);
    }
    if (sharing.size() > 1 && !needs.may_share_a_gpu) return group.locate(sharing) + " share a GPU";
    blocks = std::min(blocks, gpus[rank].multiprocessors / sharing.size());
    if (blocks == 0) return "the GPU of " + group.locate(sharing) + " cannot hold the kernel";
  }
  const std::size_t slot_bytes = needs.collectives ? tuning_.peer_slot_bytes : kSmallestSlot;
  launch_.shape = {static_cast<unsigned>(group.local_ranks.size()), static_cast<unsigned>(blocks),
                   static_cast<unsigned>(slot_bytes / kSmallestSlot * kSmallestSlot)};
  launch_.rank = group.local_rank();
  launch_.first_epoch = static_cast<std::uint32_t>(tuning_.first_sequence);
  channel_offset_ = launch_.shape.bytes();
  std::string why_not =
      regions_.connect(control, gpus, channel_offset_ + std::max(needs.channel_bytes, kTestBytes));
  if (!why_not.empty()) return why_not;
  for (int member = 0; member < size(); ++member) launch_.regions[member] = regions_.of(member);

  // The others must still be waiting for this rank's vote when it gives up.
  const Fault fault = attempt([&] {
    if (size() > 1) test(std::min(kSelfTestLimit, group.timeout / 2));
  });
  launch_.heartbeat = watchdog_.heartbeat().on_device;
  const Fault any = control.compare({{}, fault});
  return any ? std::string("the self-test failed: ") + any->what() : "";
}

std::size_t Peers::run(const Call& call, const Report& report) {
  PeerPlan plan(call, launch_.shape, one_shot_bytes_);
  launch_.arguments = static_cast<std::uint32_t>(call.arguments);
  for (bool last = false; !last;) {
    last = plan.next(launch_);
    launch_.report = last ? report : Report();
    start(call.stream);
  }
  return plan.bytes_sent();
}

void Peers::barrier(Stream stream) {
  launch_.arguments = 0;
  launch_.report = {};
  launch_.most_pieces = 0;
  launch_.ends = {};
  start(stream);
}

void Peers::start(Stream stream) {
  kernels_.flush();
  launch_.tag = watchdog_.call_tag();
  launch_peer_kernel(kernels_.device(), launch_, stream);
}

}  // namespace mpx::detail
