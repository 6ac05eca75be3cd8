#pragma once

#include <memory>
#include <vector>

#include "channel/channel.hpp"

namespace mpx::detail {

// Ranks that exchange messages through one channel, as one of them sees it. Members count from 0.
struct Team {
  [[nodiscard]] int size() const { return static_cast<int>(owners.size()); }
  void begin(bool overwrite, Stream stream) const {
    if (channel) channel->begin(overwrite, stream);
  }

  int index = 0;
  // By member: the owners whose chunks this rank sends it, and whose results it sends this rank.
  std::vector<std::vector<int>> owners = {};
  std::vector<int> readers = {};          // The members that this rank's results go to.
  std::unique_ptr<Channel> channel = {};  // Null if this rank is the only member.
  // By member: room for the arguments of Channel::publish().
  std::vector<std::size_t> outgoing = std::vector<std::size_t>(owners.size());
  std::vector<std::size_t> incoming = outgoing;
};

}  // namespace mpx::detail
