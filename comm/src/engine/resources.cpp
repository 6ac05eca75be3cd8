#include "engine/resources.hpp"

#include <algorithm>

#include "channel/packing_channel.hpp"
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

// Of a slot in the channel of a group: each owner that a member serves, with each of its subtrees.
std::size_t messages_in_group_slot(const Topology& topology, int group) {
  return topology.top().most_owners(group) * topology.most_subtrees();
}

std::unique_ptr<Channel> network_channel(const Resources& resources,
                                         std::vector<TransportChannel::Member> members, int places,
                                         std::size_t messages) {
  const std::size_t bytes = resources.message_bytes * messages;
  if (resources.packing == nullptr || !resources.packing->is_possible())
    return std::make_unique<TransportChannel>(resources.link, std::move(members), places, bytes);
  return std::make_unique<PackingChannel>(resources.link, std::move(members), places, bytes,
                                          *resources.packing);
}

Team team_of_peers(const Resources& resources, Arena* arena) {
  const Topology& topology = resources.topology;
  const Topology& top = topology.top();
  std::vector<std::vector<int>> owners(top.remote_peers().size());
  for (const int owner : top.proxied()) owners[top.index_of_peer(owner)] = {owner};
  Team team(top.index_of_peer(top.rank()), std::move(owners));
  for (int host = 0; host < top.hosts(); ++host)
    team.readers.push_back(top.index_of_peer(top.proxy(host, top.rank())));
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
  for (const int rank : top.remote_peers()) members.push_back({rank, top.host_of(rank)});
  team.channel =
      network_channel(resources, std::move(members), top.hosts(), topology.most_top_subtrees());
  return team;
}

Team team_of_group(const Resources& resources) {
  const Topology& topology = resources.topology;
  if (!topology.grouped()) return {0, {{}}};
  const Topology& top = topology.top();
  std::vector<TransportChannel::Member> members;
  std::vector<std::vector<int>> owners;
  for (const int rank : top.local_ranks()) {
    if (topology.local_rank_of(rank) != topology.local_rank_of(topology.rank())) continue;
    members.push_back({rank, static_cast<int>(members.size())});
    owners.push_back(top.proxied_by_each()[top.local_rank_of(rank)]);
  }
  Team team(topology.place_in_own_group(topology.host()), std::move(owners));
  for (const TransportChannel::Member& member : members) team.readers.push_back(member.place);
  team.channel = network_channel(resources, std::move(members), team.size(),
                                 messages_in_group_slot(topology, top.host()));
  return team;
}

Team team_of_host(const Resources& resources, Arena* arena) {
  const Topology& topology = resources.topology;
  Team team(topology.local_rank_of(topology.rank()), topology.proxied_by_each());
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

std::size_t message_bytes_for(const Resources& resources, const Arena* arena) {
  if (resources.all_share_memory) return arena->slot_bytes();
  Tuning tuning = resources.tuning;
  // Messages that bypass their slots need not fit in the cache, and fewer rounds are faster.
  if (resources.link.accepts_user_buffers() && !resources.topology.hierarchical())
    tuning.transport_slot_bytes *= 2;
  return link_message_bytes(resources.topology, resources.memory,
                            arena != nullptr || resources.gpus != nullptr, tuning);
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
  const Topology& top = topology.top();
  std::size_t far = 0;
  // Groups differ only in the last.
  for (const int group : {0, top.hosts() - 1}) {
    const std::size_t hosts = top.ranks_on(group).size() / topology.ranks_on(0).size();
    if (topology.grouped()) far = std::max(far, hosts * messages_in_group_slot(topology, group));
  }
  far += top.most_peers() * topology.most_top_subtrees();
  const std::size_t messages = far * TransportChannel::kSlots + near;
  const bool on_device = memory == Memory::device;
  const std::size_t budget = on_device                 ? tuning.device_budget_bytes
                             : topology.hierarchical() ? tuning.hierarchical_budget_bytes
                                                       : tuning.transport_budget_bytes;
  const std::size_t most = on_device ? tuning.device_slot_bytes : tuning.transport_slot_bytes;
  const std::size_t bytes = message_capacity(budget, messages, most);
  if (!topology.grouped()) return bytes;
  // Between groups a message is one chunk. To stay worth sending, it may take more than the budget.
  const std::size_t wanted = std::min(tuning.message_cost_bytes, most);
  return std::max(bytes, message_capacity(4 * budget, messages, wanted));
}

std::size_t peer_channel_bytes(const Topology& topology, const Tuning& tuning) {
  const std::size_t members =
      topology.hierarchical() ? topology.local_ranks().size() : topology.size();
  return PeerChannel::slots(members) * messages_in_slot(topology) *
         link_message_bytes(topology, Memory::device, /*shared=*/true, tuning);
}

Resources::Resources(Memory kind, const Topology& ranks, const Tuning& sizes, Link& own_link,
                     Arena* arena, Packing* own_packing, Peers* local_gpus)
    : memory(kind),
      topology(ranks),
      tuning(sizes),
      link(own_link),
      packing(own_packing),
      gpus(local_gpus),
      all_share_memory(arena != nullptr && !topology.hierarchical()),
      message_bytes(message_bytes_for(*this, arena)),
      workspace{link.kernels(), reinterpret_cast<StatusData*>(link.allocate(sizeof(StatusData))),
                spare_messages(topology, link, message_bytes), tuning.streaming_bytes},
      peers(team_of_peers(*this, arena)),
      group(team_of_group(*this)),
      local(team_of_host(*this, arena)) {
  if (gpus != nullptr) gpus->set_guard(workspace.status);
  workspace.sources.reserve(topology.size());
  workspace.groups.reserve(topology.size() / kMostScatteredSources + 1);
}

// A lossy wire's first round would write residuals, and a packed one sends its labels first.
Header Resources::open(const Call& call, Handshake& calls_handshake, const Header& header) const {
  const bool piggybacks = handshake_carries_rounds && call.blocks != 0 && !call.lossy() &&
                          !packing->is_on() && !packing->is_on_trial();
  return piggybacks ? calls_handshake.open(header) : calls_handshake.exchange(header);
}

void Resources::share_status(Stream stream) {
  for (Team* team : {&local, &group, &peers}) {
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
