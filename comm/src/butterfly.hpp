// The messages of recursive doubling, for any number of ranks.
//
// At level l, each aligned group of 2^l ranks trades what it knows with its neighbour. That is the
// numeric contract's tree: a group with no neighbour moves up unchanged. When the neighbour is
// short, its ranks each reach one rank of the full group, and those pass the message on, doubling
// again. So no rank has more than log2(n) messages open, and there are at most 2 log2(n) hops.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "link.hpp"

namespace mpx::detail {

struct Group {
  int begin = 0;
  int end = 0;
};

struct Level {
  Group mine;
  Group theirs;
  int send_to = -1;  // Nobody, if negative.
  int receive_from = -1;
  std::vector<int> forward_to;
};

// The levels at which this rank's group has a neighbour.
std::vector<Level> butterfly(int rank, int size);

// Gives the neighbouring group `mine`, and gets `theirs` from it.
void trade(Link& link, const Level& level, std::span<const std::byte> mine,
           std::span<std::byte> theirs, Stream stream);

}  // namespace mpx::detail
