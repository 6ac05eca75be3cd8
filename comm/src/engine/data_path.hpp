#pragma once

#include <memory>
#include <optional>

#include "algorithms/direct.hpp"
#include "algorithms/recursive_doubling.hpp"
#include "shm/arena.hpp"

namespace mpx::detail {

// How long a message of direct exchange over a link may be, so that all of any rank's slots
// together keep to the budget. `shared` is whether neighbours have an arena.
std::size_t link_message_bytes(const Topology& topology, Memory memory, bool shared,
                               const Tuning& tuning);

// The algorithms for one kind of memory, and their scratch.
struct DataPath {
  // An arena serves the neighbours in a hierarchical topology, and otherwise all ranks. The rest
  // goes over the link.
  DataPath(const Call& call, const Topology& topology, Memory memory, Link& link, Arena* arena,
           const Tuning& tuning);

  // Before the handshake. A rank that ran out of memory later could not tell its peers.
  void reserve_for(const Call& call);

  StatusData* status;
  std::size_t message_bytes;
  Payload payload;
  std::unique_ptr<Channel> partners;
  std::unique_ptr<Channel> neighbours;
  Direct direct;
  std::optional<RecursiveDoubling> doubling;  // Not where all ranks share memory.
  std::size_t reserved_segments = 0;
};

}  // namespace mpx::detail
