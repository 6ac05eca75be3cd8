#include "engine/resources.hpp"

#include <algorithm>

#include "channel/peer_channel.hpp"
#include "channel/shm_channel.hpp"
#include "channel/transport_channel.hpp"

namespace mpx::detail {
namespace {

// How many messages go to one local rank in a round.
std::size_t messages_in_slot(const Topology& topology) {
  return topology.hierarchical() ? topology.most_owners(topology.host()) : 1;
}

std::unique_ptr<Channel> peer_channel(const Resources& resources) {
  return std::make_unique<PeerChannel>(
      *resources.gpus, resources.link.counters(),
      resources.message_bytes * messages_in_slot(resources.topology));
}

Team team_of_peers(const Resources& resources, Arena* arena) {
  const Topology& topology = resources.topology;
  Team team{topology.index_of_peer(topology.rank()),
            std::vector<std::vector<int>>(topology.remote_peers().size())};
  for (const int owner : topology.proxied()) team.owners[topology.index_of_peer(owner)] = {owner};
  for (int host = 0; host < topology.hosts(); ++host)
    team.readers.push_back(topology.index_of_peer(topology.proxy(host, topology.rank())));
  if (team.size() == 1) return team;
  if (resources.gpus != nullptr && !topology.hierarchical()) {
    team.channel = peer_channel(resources);
    return team;
  }
  if (resources.all_share_memory) {
    team.channel = std::make_unique<ShmChannel>(
        *arena, resources.tuning.first_sequence,
        resources.link.allocate(Channel::kDepth * resources.message_bytes));
    return team;
  }
  std::vector<TransportChannel::Member> members;
  for (const int rank : topology.remote_peers()) members.push_back({rank, topology.host_of(rank)});
  team.channel =
      std::make_unique<TransportChannel>(resources.link, std::move(members), topology.hosts(),
                                         resources.message_bytes * topology.most_subtrees());
  return team;
}

Team team_of_host(const Resources& resources, Arena* arena) {
  const Topology& topology = resources.topology;
  Team team{topology.local_rank_of(topology.rank()), topology.proxied_by_each()};
  std::vector<TransportChannel::Member> members;
  for (const int rank : topology.local_ranks()) {
    team.readers.push_back(topology.local_rank_of(rank));
    members.push_back({rank, team.readers.back()});
  }
  if (team.size() == 1) return team;
  if (resources.gpus != nullptr) {
    team.channel = peer_channel(resources);
  } else if (arena != nullptr) {
    team.channel = std::make_unique<ShmChannel>(*arena, resources.tuning.first_sequence, nullptr);
  } else {
    team.channel =
        std::make_unique<TransportChannel>(resources.link, std::move(members), team.size(),
                                           resources.message_bytes * messages_in_slot(topology));
  }
  return team;
}

// For Payload's sums of groups of terms. On a lossy wire, those are up to four times as wide as
// anything that travels.
std::span<std::byte> spare_messages(const Topology& topology, Link& link,
                                    std::size_t message_bytes) {
  const auto ranks = static_cast<std::size_t>(topology.size());
  if (!topology.hierarchical() || ranks <= kMostScatteredSources) return {};
  const std::size_t bytes = (ranks / kMostScatteredSources + 1) * 4 * message_bytes;
  return {link.allocate(bytes), bytes};
}

}  // namespace

std::size_t link_message_bytes(const Topology& topology, Memory memory, bool shared,
                               const Tuning& tuning) {
  const auto slots_among = [&](std::size_t ranks) {
    if (!shared) return ranks * TransportChannel::kSlots;
    return memory == Memory::device ? PeerChannel::slots(ranks) : ranks * Channel::kDepth;
  };
  std::size_t near = 0;
  for (int host = 0; host < topology.hosts(); ++host) {
    const std::size_t ranks = topology.ranks_on(host).size();
    if (ranks > 1) near = std::max(near, slots_among(ranks) * topology.most_owners(host));
  }
  const std::size_t messages =
      topology.most_peers() * topology.most_subtrees() * TransportChannel::kSlots + near;
  if (memory == Memory::device)
    return message_capacity(tuning.device_budget_bytes, messages, tuning.device_slot_bytes);
  return message_capacity(
      topology.hierarchical() ? tuning.hierarchical_budget_bytes : tuning.transport_budget_bytes,
      messages, tuning.transport_slot_bytes);
}

std::size_t peer_channel_bytes(const Topology& topology, const Tuning& tuning) {
  const std::size_t members =
      topology.hierarchical() ? topology.local_ranks().size() : topology.size();
  return PeerChannel::slots(members) * messages_in_slot(topology) *
         link_message_bytes(topology, Memory::device, /*shared=*/true, tuning);
}

Resources::Resources(Memory kind, const Topology& ranks, const Tuning& sizes, Link& own_link,
                     Arena* arena, Handshake* eager, Peers* local_gpus)
    : memory(kind),
      topology(ranks),
      tuning(sizes),
      link(own_link),
      handshake(eager),
      gpus(local_gpus),
      all_share_memory(arena != nullptr && !topology.hierarchical()),
      message_bytes(
          arena != nullptr && all_share_memory
              ? arena->slot_bytes()
              : link_message_bytes(topology, memory, arena != nullptr || gpus != nullptr, tuning)),
      workspace{link.kernels(), reinterpret_cast<StatusData*>(link.allocate(sizeof(StatusData))),
                spare_messages(topology, link, message_bytes), tuning.streaming_bytes},
      peers(team_of_peers(*this, arena)),
      local(team_of_host(*this, arena)) {
  if (gpus != nullptr) gpus->set_guard(workspace.status);
  workspace.sources.reserve(topology.size());
  workspace.groups.reserve(topology.size() / kMostScatteredSources + 1);
}

void Resources::share_status(Stream stream) {
  for (Team* team : {&local, &peers}) {
    Channel* const channel = team->channel.get();
    if (channel == nullptr) continue;
    channel->begin(/*overwrite=*/false, stream);
    workspace.send_status(channel->take(Phase::gather, 0, team->index), stream);
    std::ranges::fill(team->outgoing, sizeof(StatusData));
    channel->publish(Phase::gather, 0, team->outgoing, team->outgoing);
    for (int member = 0; member < team->size(); ++member) {
      if (member != team->index)
        workspace.merge_status(channel->view(Phase::gather, 0, member), stream);
    }
    channel->release(Phase::gather, 0);
  }
}

}  // namespace mpx::detail
