#include "topology/topology.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace mpx::detail {
namespace {

// Each rank's group, or nothing if the ranks are not placed evenly. A group has about sqrt(hosts)
// hosts. The last absorbs a small remainder, which as a group of its own would have to talk to most
// of the other hosts.
std::vector<int> groups_of(std::span<const int> host_of, int hosts) {
  const int each = static_cast<int>(host_of.size()) / hosts;
  int span = 1;
  while (span * span < hosts) span *= 2;
  const int count = (hosts + span / 2) / span;
  std::vector<int> groups;
  for (int rank = 0; rank < std::ssize(host_of); ++rank) {
    if (count < 2 || host_of[rank] != rank / each) return {};
    groups.push_back(std::min(host_of[rank] / span, count - 1));
  }
  return groups;
}

std::size_t most_on_one_host(std::span<const Subtree> subtrees, int hosts) {
  std::vector<std::size_t> counts(hosts);
  for (const Subtree& subtree : subtrees) ++counts[subtree.host];
  return std::ranges::max(counts);
}

}  // namespace

Topology::Topology(std::vector<int> hosts, int rank, std::size_t most_ungrouped)
    : rank_(rank),
      host_of_(std::move(hosts)),
      ranks_on_(*std::max_element(host_of_.begin(), host_of_.end()) + 1),
      turn_(host_of_.size()),
      index_of_peer_(host_of_.size(), -1) {
  for (int other = 0; other < size(); ++other) {
    std::vector<int>& group = ranks_on_[host_of_[other]];
    local_rank_of_.push_back(static_cast<int>(group.size()));
    group.push_back(other);
  }
  int turn = 0;
  for (const std::vector<int>& group : ranks_on_) {
    for (const int other : group) turn_[other] = turn++;
  }
  owners_.resize(local_ranks().size());
  for (int other = 0; other < size(); ++other) {
    const int ours = proxy(host(), other);
    owners_[local_rank_of(ours)].push_back(other);
    if (ours != rank_ && proxy(host_of(other), rank_) != other) continue;
    index_of_peer_[other] = static_cast<int>(peers_.size());
    peers_.push_back(other);
  }
  if (ranks_on_.size() <= most_ungrouped) return;
  if (std::vector<int> groups = groups_of(host_of_, this->hosts()); !groups.empty())
    groups_ = std::make_shared<const Topology>(std::move(groups), rank);
}

Topology Topology::flat(int ranks, int rank) {
  std::vector<int> hosts(ranks);
  std::iota(hosts.begin(), hosts.end(), 0);
  return {std::move(hosts), rank};
}

// Remote owners are assigned to a host's ranks round-robin. So among hosts of one size, a rank
// talks only to those with its own local rank, which share a rail on many networks.
int Topology::proxy(int host, int owner) const {
  const std::span<const int> group = ranks_on(host);
  return host == host_of(owner) ? owner : group[turn_[owner] % group.size()];
}

std::vector<Subtree> Topology::subtrees(int least) const {
  std::vector<Subtree> found;
  const auto size = static_cast<unsigned>(host_of_.size());
  for (unsigned first = 0; first < size;) {
    const int host = host_of_[first];
    unsigned run = 1;
    while (first + run < size && host_of_[first + run] == host) ++run;
    // The last subtree of all may be short.
    unsigned span = first + run == size ? std::bit_ceil(run) : std::bit_floor(run);
    if (first != 0) span = std::min(span, 1U << std::countr_zero(first));
    const auto ranks = static_cast<int>(std::min(span, run));
    if (ranks >= least) found.push_back({host, ranks, std::countr_zero(span)});
    for (int i = 0; ranks < least && i < ranks; ++i) found.push_back({host});
    first += ranks;
  }
  return found;
}

int Topology::place_in_own_group(int host) const {
  const int first = ranks_on(host).front();
  return top().host_of(first) == top().host() ? host - host_of(top().local_ranks().front()) : -1;
}

std::vector<Subtree> Topology::whole_hosts() const {
  std::vector<Subtree> all(hosts());
  for (int host = 0; host < hosts(); ++host)
    all[host] = {host, static_cast<int>(ranks_on(host).size())};
  return all;
}

std::vector<Subtree> Topology::runs_of_hosts() const {
  std::vector<int> groups(hosts());
  for (int host = 0; host < hosts(); ++host) groups[host] = top().host_of(ranks_on(host).front());
  std::vector<Subtree> runs = Topology(std::move(groups), host()).subtrees(1);
  for (Subtree& run : runs) run.ranks *= size() / hosts();
  return runs;
}

std::size_t Topology::most_owners(int host) const {
  return (host_of_.size() - 1) / ranks_on(host).size() + 1;
}

std::size_t Topology::most_peers() const {
  std::size_t owners = 0;
  bool even = true;
  for (int host = 0; host < hosts(); ++host) {
    owners = std::max(owners, most_owners(host));
    even = even && ranks_on(host).size() == ranks_on(0).size();
  }
  return even ? owners : std::min(host_of_.size(), owners + hosts() - 1);
}

std::size_t Topology::most_subtrees() const {
  return most_on_one_host(subtrees(kAlwaysWorthSumming), hosts());
}

std::size_t Topology::most_top_subtrees() const {
  return std::max(top().most_subtrees(),
                  grouped() ? most_on_one_host(runs_of_hosts(), top().hosts()) : 0);
}

}  // namespace mpx::detail
