#pragma once

#include "channel/packing.hpp"
#include "channel/team.hpp"
#include "comm/tuning.hpp"
#include "handshake/handshake.hpp"
#include "message/payload.hpp"
#include "peer/launch.hpp"
#include "shm/arena.hpp"
#include "topology/topology.hpp"

namespace mpx::detail {

class Peers;

// How long a message through a link's channel may be, so that all of any rank's slots together
// keep to the budget. `shared` is whether local ranks have an arena, or are Peers.
std::size_t link_message_bytes(const Topology& topology, Memory memory, bool shared,
                               const Tuning& tuning);
// What a PeerChannel takes of each region on this host.
std::size_t peer_channel_bytes(const Topology& topology, const Tuning& tuning);

// What the algorithms for one kind of memory work with. It lives as long as they do.
struct Resources {
  // An arena, or the peers, serve the local ranks in a hierarchical topology, and otherwise all
  // ranks. The rest goes over the link.
  Resources(Memory kind, const Topology& ranks, const Tuning& sizes, Link& own_link, Arena* arena,
            Packing* own_packing, Peers* local_gpus = nullptr);

  // For start() in an algorithm that uses the teams: the handshake, in the first round if it can
  // be.
  Header open(const Call& call, Handshake& calls_handshake, const Header& header) const;

  // Gives every rank the status of all, with one message to each member of each team.
  void share_status(Stream stream);

  Memory memory;
  const Topology& topology;
  const Tuning& tuning;
  Link& link;                      // For messages to any rank.
  Packing* packing;                // Null on a device.
  Handshake* handshake = nullptr;  // Null on a device, whose data it cannot carry.
  bool handshake_carries_rounds = false;
  Peers* gpus;    // Null on the host, and where NCCL carries all.
  Report report;  // Of the call that is being queued on a device.
  bool all_share_memory;
  std::size_t message_bytes;  // The most that a chunk may take in a team's channel.
  Workspace workspace;
  Team peers;  // All ranks, or in a hierarchical topology this rank and its remote peers.
  Team group;  // The ranks of its index on the hosts of its group, or else this one alone.
  Team local;  // The ranks of this host in a hierarchical topology, and otherwise this one alone.
};

}  // namespace mpx::detail
