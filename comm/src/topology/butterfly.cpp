#include "topology/butterfly.hpp"

#include <algorithm>
#include <cstdint>

namespace mpx::detail {

std::optional<Level> level_of(int rank, int size, std::int64_t span) {
  const auto group = [&](std::int64_t index) {
    return RankRange{static_cast<int>(std::min<std::int64_t>(index * span, size)),
                     static_cast<int>(std::min<std::int64_t>((index + 1) * span, size))};
  };
  Level level{.mine = group(rank / span), .theirs = group((rank / span) ^ 1)};
  const int others = level.theirs.end - level.theirs.begin;
  if (others == 0) return std::nullopt;

  const int position = rank - level.mine.begin;
  int informed = others;  // How many of this group have the message. It doubles with each hop.
  if (position < others) {
    level.send_to = level.receive_from = level.theirs.begin + position;
  } else {
    while (2 * informed <= position) informed *= 2;
    level.receive_from = rank - informed;
    informed *= 2;
  }
  level.first_hop = informed;
  return level;
}

std::vector<Level> butterfly(int rank, int size) {
  std::vector<Level> levels;
  for (std::int64_t span = 1; span < size; span *= 2) {
    if (const std::optional<Level> level = level_of(rank, size, span)) levels.push_back(*level);
  }
  return levels;
}

void trade(Link& link, const Level& level, std::span<const std::byte> mine,
           std::span<std::byte> theirs, Stream stream) {
  if (level.send_to >= 0) link.send(level.send_to, mine.data(), mine.size());
  link.receive(level.receive_from, theirs.data(), theirs.size());
  link.post_and_wait(stream);
  level.for_each_forward(link.group().rank,
                         [&](int peer) { link.send(peer, theirs.data(), theirs.size()); });
  link.post_and_wait(stream);
}

}  // namespace mpx::detail
