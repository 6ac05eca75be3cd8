#include "handshake/transport_handshake.hpp"

#include <cstring>

namespace mpx::detail {

static_assert(sizeof(Header) <= kLine);

TransportHandshake::TransportHandshake(Link& link, RecursiveDoubling& doubling,
                                       std::size_t rider_bytes)
    : link_(link),
      doubling_(doubling),
      message_bytes_(kLine + kFirstPiece + round_up(rider_bytes, kLine)),
      mine_(link.allocate(2 * message_bytes_)),
      theirs_(mine_ + message_bytes_) {}

bool TransportHandshake::board() { return doubling_.start(message_bytes_ - kLine); }

Header TransportHandshake::exchange(const Header& header, bool riding) {
  Header merged = header;

  if (riding) doubling_.load(mine_ + kLine);
  for (const Level& level : doubling_.levels()) {
    std::memcpy(mine_, &merged, sizeof(Header));
    trade(link_, level, {mine_, message_bytes_}, {theirs_, message_bytes_}, {});
    Header other;
    std::memcpy(&other, theirs_, sizeof(Header));
    merged.merge(other);
    riding = riding && merged.refused == 0 && merged.withdrawal.rank_plus_one == 0;
    if (riding) doubling_.merge(level, mine_ + kLine, theirs_ + kLine);
  }
  merged.withdrawal.check();
  if (riding) doubling_.store(mine_ + kLine);
  return merged;
}

}  // namespace mpx::detail
