#include "engine/data_path.hpp"

#include <algorithm>

#include "channel/shm_channel.hpp"
#include "channel/transport_channel.hpp"

namespace mpx::detail {
namespace {

bool all_share(const Topology& topology, const Arena* arena) {
  return arena != nullptr && !topology.hierarchical();
}

std::unique_ptr<Channel> channel_of_partners(const Topology& topology, Link& link, Arena* arena,
                                             std::size_t message_bytes, const Tuning& tuning) {
  if (all_share(topology, arena)) {
    return std::make_unique<ShmChannel>(*arena, tuning.first_sequence,
                                        link.allocate(Channel::kDepth * message_bytes));
  }
  std::vector<TransportChannel::Member> members;
  for (const int rank : topology.remote_peers()) members.push_back({rank, topology.host_of(rank)});
  return std::make_unique<TransportChannel>(link, std::move(members), topology.hosts(),
                                            message_bytes * Direct::most_terms_of_a_host(topology));
}

std::unique_ptr<Channel> channel_of_neighbours(const Topology& topology, Link& link, Arena* arena,
                                               std::size_t message_bytes, const Tuning& tuning) {
  const auto size = static_cast<int>(topology.local_ranks().size());
  if (size == 1) return nullptr;
  if (arena != nullptr) return std::make_unique<ShmChannel>(*arena, tuning.first_sequence, nullptr);
  std::vector<TransportChannel::Member> members;
  for (const int rank : topology.local_ranks())
    members.push_back({rank, topology.local_rank_of(rank)});
  return std::make_unique<TransportChannel>(link, std::move(members), size,
                                            message_bytes * topology.most_owners(topology.host()));
}

// For Payload's sums of groups of terms. On a lossy wire, those are up to four times as wide as
// anything that travels.
std::span<std::byte> spare_messages(const Topology& topology, Link& link,
                                    std::size_t message_bytes) {
  const auto ranks = static_cast<std::size_t>(link.group().size);
  if (!topology.hierarchical() || ranks <= kMostScatteredSources) return {};
  const std::size_t bytes = (ranks / kMostScatteredSources + 1) * 4 * message_bytes;
  return {link.allocate(bytes), bytes};
}

}  // namespace

std::size_t link_message_bytes(const Topology& topology, Memory memory, bool shared,
                               const Tuning& tuning) {
  std::size_t near = 0;
  for (int host = 0; host < topology.hosts(); ++host) {
    const std::size_t ranks = topology.ranks_on(host).size();
    if (ranks > 1) near = std::max(near, ranks * topology.most_owners(host));
  }
  const std::size_t far = topology.most_peers() * Direct::most_terms_of_a_host(topology);
  const std::size_t messages =
      far * TransportChannel::kSlots + near * (shared ? Channel::kDepth : TransportChannel::kSlots);
  if (memory == Memory::device)
    return message_capacity(tuning.device_budget, messages, tuning.device_slot_bytes);
  return message_capacity(
      topology.hierarchical() ? tuning.two_level_budget : tuning.transport_budget, messages,
      tuning.transport_slot_bytes);
}

DataPath::DataPath(const Call& call, const Topology& topology, Memory memory, Link& link,
                   Arena* arena, const Tuning& tuning)
    : status(reinterpret_cast<StatusData*>(link.allocate(sizeof(StatusData)))),
      message_bytes(all_share(topology, arena)
                        ? arena->slot_bytes()
                        : link_message_bytes(topology, memory, arena != nullptr, tuning)),
      payload(call, link.kernels(), status, spare_messages(topology, link, message_bytes),
              tuning.streaming_bytes),
      partners(channel_of_partners(topology, link, arena, message_bytes, tuning)),
      neighbours(channel_of_neighbours(topology, link, arena, message_bytes, tuning)),
      direct(payload, topology,
             {*partners, neighbours.get(), message_bytes,
              /*relay=*/!all_share(topology, arena) && call.size > 2}) {
  if (all_share(topology, arena)) return;
  const std::size_t bytes =
      memory == Memory::host ? tuning.doubling_bytes : tuning.device_doubling_bytes;
  doubling.emplace(payload, link, message_capacity(bytes, 1, bytes));
}

void DataPath::reserve_for(const Call& call) {
  if (call.segments.size() <= reserved_segments) return;
  direct.reserve();
  if (doubling) doubling->reserve();
  reserved_segments = call.segments.size();
}

}  // namespace mpx::detail
