#pragma once

#include <memory>
#include <optional>

#include "arena.hpp"
#include "direct.hpp"
#include "doubling.hpp"

namespace mpx::detail {

// The algorithms for one kind of memory, and their scratch.
struct DataPath {
  // Without an arena, parcels go over the link.
  DataPath(const Call& call, Memory memory, Link& link, Arena* arena, const Tuning& tuning);

  StatusData* status;
  Payload payload;
  std::unique_ptr<Mailbox> mailbox;
  Direct direct;
  std::optional<Doubling> doubling;  // Not in shared memory.
};

}  // namespace mpx::detail
