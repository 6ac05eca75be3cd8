#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "channel/channel.hpp"

namespace mpx::detail {

// Ranks that exchange messages through one channel, as one of them sees it. Members count from 0.
struct Team {
  struct Route {
    int owner;
    int member;
  };

  Team(int own_index, std::vector<std::vector<int>> owners_of_each)
      : index(own_index), owners(std::move(owners_of_each)) {
    for (int member = 0; member < size(); ++member) {
      for (const int owner : owners[member]) routes.push_back({owner, member});
    }
    std::ranges::sort(routes, {}, &Route::owner);
  }

  [[nodiscard]] int size() const { return static_cast<int>(owners.size()); }
  void begin(bool overwrite, Stream stream) const {
    if (channel) channel->begin(overwrite, stream);
  }

  int index;
  // By member: the owners whose chunks this rank sends it, and whose results it sends this rank.
  // Their messages lie one after another, in the order of their ranks.
  std::vector<std::vector<int>> owners;
  std::vector<Route> routes;         // The same, by owner.
  std::vector<int> readers;          // The members that this rank's results go to.
  std::unique_ptr<Channel> channel;  // Null if this rank is the only member.
  // By member: room for the arguments of Channel::publish().
  std::vector<std::size_t> outgoing = std::vector<std::size_t>(owners.size());
  std::vector<std::size_t> incoming = outgoing;
};

}  // namespace mpx::detail
