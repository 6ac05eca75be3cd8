#pragma once

#include <memory>
#include <optional>

#include "algorithms/direct.hpp"
#include "algorithms/recursive_doubling.hpp"
#include "shm/arena.hpp"

namespace mpx::detail {

// How long a parcel of direct exchange over a link may be, so that all of any rank's slots together
// keep to the budget. `shared` is whether neighbours have an arena.
std::size_t link_parcel_bytes(const HostLayout& layout, Memory memory, bool shared,
                              const Tuning& tuning);

// The algorithms for one kind of memory, and their scratch.
struct DataPath {
  // An arena serves the neighbours in a nested layout, and otherwise all ranks. The rest goes over
  // the link.
  DataPath(const Call& call, const HostLayout& layout, Memory memory, Link& link, Arena* arena,
           const Tuning& tuning);

  // Before the header exchange. A rank that ran out of memory later could not tell its peers.
  void reserve_for(const Call& call);

  StatusData* status;
  std::size_t parcel_bytes;
  Payload payload;
  std::unique_ptr<Mailbox> partners;
  std::unique_ptr<Mailbox> neighbours;
  Direct direct;
  std::optional<Doubling> doubling;  // Not where all ranks share memory.
  std::size_t reserved_segments = 0;
};

}  // namespace mpx::detail
