// Which ranks share a host, and who speaks for whom between hosts.
//
// Each element has an owner. On every host, one rank is that owner's proxy: it collects what the
// host contributes to the owner's elements, and hands the results out again. An owner is its own
// proxy. In a flat topology each rank counts as a host, and so is the proxy of every owner.
//
// Many hosts form groups of 2^k, so that a rank talks to its own group's hosts and to one rank of
// each other group. The groups are the hosts of a second Topology.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <span>
#include <vector>

namespace mpx::detail {

// Ranks of one host whose inputs reach an owner as one: a subtree of the contract's tree, or on a
// lossy wire all of them.
struct Subtree {
  int host = 0;
  int ranks = 1;
  int level = 0;  // As in a Source.
};

// A partial sum is at most this many times as wide as an input.
inline constexpr int kAlwaysWorthSumming = 4;

class Topology {
 public:
  // `hosts` has an index for each rank. They are numbered in the order of their first ranks.
  // More than `most_ungrouped` form groups, if all have as many ranks, and those are consecutive.
  Topology(std::vector<int> hosts, int rank,
           std::size_t most_ungrouped = std::numeric_limits<std::size_t>::max());
  // With each rank as a host.
  static Topology flat(int ranks, int rank);

  // Whether some host has several ranks, or there are groups. A job on one host has a flat
  // topology.
  [[nodiscard]] bool hierarchical() const { return hosts() < size() || grouped(); }
  [[nodiscard]] bool grouped() const { return groups_ != nullptr; }
  // The one whose proxies talk to the owners: that of the groups, or else this one.
  [[nodiscard]] const Topology& top() const { return grouped() ? *groups_ : *this; }
  [[nodiscard]] int size() const { return static_cast<int>(host_of_.size()); }
  [[nodiscard]] int hosts() const { return static_cast<int>(ranks_on_.size()); }
  [[nodiscard]] int host_of(int rank) const { return host_of_[rank]; }
  [[nodiscard]] std::span<const int> ranks_on(int host) const { return ranks_on_[host]; }
  [[nodiscard]] int local_rank_of(int rank) const { return local_rank_of_[rank]; }
  [[nodiscard]] int proxy(int host, int owner) const;

  // The rest is as this rank sees it. Its local ranks are those of its host, itself among them.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int host() const { return host_of_[rank_]; }
  [[nodiscard]] std::span<const int> local_ranks() const { return ranks_on(host()); }
  // By local rank: the owners whose proxy it is, in the order of their ranks.
  [[nodiscard]] const std::vector<std::vector<int>>& proxied_by_each() const { return owners_; }
  [[nodiscard]] std::span<const int> proxied() const { return owners_[local_rank_of(rank_)]; }
  // Those owners and this rank's proxies, in order. It is among them itself.
  [[nodiscard]] std::span<const int> remote_peers() const { return peers_; }
  [[nodiscard]] int index_of_peer(int rank) const { return index_of_peer_[rank]; }
  // Where a host is among those of this rank's group, or -1.
  [[nodiscard]] int place_in_own_group(int host) const;

  // The largest subtrees that lie on one host, in rank order. Those of fewer than `least` ranks are
  // given as single ranks.
  [[nodiscard]] std::vector<Subtree> subtrees(int least) const;
  // The leaves of a lossy wire's tree, and the largest subtrees of that which lie in one group.
  [[nodiscard]] std::vector<Subtree> whole_hosts() const;
  [[nodiscard]] std::vector<Subtree> runs_of_hosts() const;

  // Bounds that hold for all ranks, so that they can size their messages alike.
  [[nodiscard]] std::size_t most_owners(int host) const;
  [[nodiscard]] std::size_t most_peers() const;
  [[nodiscard]] std::size_t most_subtrees() const;      // On one host.
  [[nodiscard]] std::size_t most_top_subtrees() const;  // On one host of top(), on any wire.

 private:
  int rank_;
  std::vector<int> host_of_;
  std::vector<std::vector<int>> ranks_on_;
  std::vector<int> local_rank_of_;
  std::vector<int> turn_;  // A rank's place when they are listed host by host.
  std::vector<std::vector<int>> owners_;
  std::vector<int> peers_;
  std::vector<int> index_of_peer_;
  std::shared_ptr<const Topology> groups_;
};

}  // namespace mpx::detail
