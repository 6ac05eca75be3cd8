// The messages of recursive doubling, for any number of ranks.
//
// At level l, each aligned group of 2^l ranks trades what it knows with its neighbour. That is the
// numeric contract's tree: a group with no neighbour moves up unchanged. When the neighbour is
// short, its ranks each reach one rank of the full group, and those pass the message on, doubling
// again. So no rank has more than log2(n) messages open, and there are at most 2 log2(n) hops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "transport/link.hpp"

namespace mpx::detail {

struct RankRange {
  int begin = 0;
  int end = 0;
};

struct Level {
  RankRange mine;
  RankRange theirs;
  int send_to = -1;  // Nobody, if negative.
  int receive_from = -1;
  int first_hop = 0;

  // Calls visit(peer) for each rank to which `rank` passes on what it receives.
  template <class Visit>
  void for_each_forward(int rank, const Visit& visit) const {
    for (std::int64_t hop = first_hop; rank + hop < mine.end; hop *= 2)
      visit(static_cast<int>(rank + hop));
  }
};

// The level whose groups have `span` ranks, unless this rank's has no neighbour there.
std::optional<Level> level_of(int rank, int size, std::int64_t span);

// The levels at which this rank's group has a neighbour.
std::vector<Level> butterfly(int rank, int size);

// Gives the neighbouring group `mine`, and gets `theirs` from it.
void trade(Link& link, const Level& level, std::span<const std::byte> mine,
           std::span<std::byte> theirs, Stream stream);

}  // namespace mpx::detail
