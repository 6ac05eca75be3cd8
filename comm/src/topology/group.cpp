#include "topology/group.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "mpx/error.hpp"
#include "reduce/arguments.hpp"

namespace mpx::detail {
namespace {

// Joins phrase(ranks, text) for each distinct text that is not empty, in order of first rank.
template <class Phrase>
std::string join_groups(std::span<const std::string> texts, const char* separator,
                        const Phrase& phrase) {
  constexpr std::size_t kMostGroups = 16;
  std::map<std::string, std::vector<int>> groups;
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (!texts[rank].empty()) groups[texts[rank]].push_back(static_cast<int>(rank));
  }
  std::string joined;
  std::size_t shown = 0;
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    const auto group = groups.find(texts[rank]);
    if (group == groups.end() || std::cmp_not_equal(group->second.front(), rank)) continue;
    if (shown > 0) joined += separator;
    if (shown == kMostGroups)
      return joined + "and " + std::to_string(groups.size() - shown) + " more";
    joined += phrase(group->second, group->first);
    ++shown;
  }
  return joined;
}

}  // namespace

std::string rank_list(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (first > 0) text += ", ";
    text += std::to_string(ranks[first]);
    if (last > first) text.append("-").append(std::to_string(ranks[last]));
  }
  return text;
}

void sort_ranks(std::vector<int>& ranks) {
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
}

std::vector<int> outlier_ranks(std::span<const std::optional<std::uint64_t>> values) {
  std::map<std::uint64_t, int> votes;
  int most = 0;
  for (const auto& value : values) {
    if (value) most = std::max(most, ++votes[*value]);
  }
  const bool tie =
      std::ranges::count_if(votes, [&](const auto& vote) { return vote.second == most; }) > 1;
  std::vector<int> odd;
  for (std::size_t rank = 0; rank < values.size(); ++rank) {
    const auto& value = values[rank];
    if (value && (tie || votes[*value] != most)) odd.push_back(static_cast<int>(rank));
  }
  return odd;
}

void check_rank(const char* subject, int rank, int size) {
  if (rank >= 0 && rank < size) return;
  reject(subject + std::to_string(rank) + " is not a rank from 0 to " + std::to_string(size - 1));
}

std::vector<std::string> split_texts(const char* all, std::span<const std::size_t> lengths) {
  std::vector<std::string> texts;
  for (const std::size_t length : lengths) {
    texts.emplace_back(all, all + length);
    all += length;
  }
  return texts;
}

std::string values_by_rank(std::span<const std::string> values) {
  return join_groups(values, ", ", [](const std::vector<int>& ranks, const std::string& value) {
    return rank_list(ranks) + (ranks.size() == 1 ? " has " : " have ") + value;
  });
}

std::string faults_by_rank(std::span<const std::string> faults) {
  return join_groups(faults, "; ", [](const std::vector<int>& ranks, const std::string& fault) {
    return rank_list(ranks) + ": " + fault;
  });
}

void Group::set_hosts(std::span<const std::string> machines, int ranks_per_host) {
  std::map<std::string_view, int> seen;
  std::map<std::string, int> indices;
  for (int other = 0; other < size; ++other) {
    const int index = seen[machines[other]]++;
    if (machines[other] == machines[rank]) machine_ranks.push_back(other);
    std::string& host = hosts.emplace_back(machines[other]);
    if (ranks_per_host > 0) host.append("#").append(std::to_string(index / ranks_per_host));
    host_indices.push_back(indices.emplace(host, indices.size()).first->second);
  }
  for (int other = 0; other < size; ++other) {
    if (is_local(other)) local_ranks.push_back(other);
  }
}

std::string Group::locate(std::span<const int> ranks) const {
  if (hosts.empty()) return rank_list(ranks);
  std::vector<std::string> places(hosts.size());
  for (const int other : ranks) places.at(other) = " on " + hosts.at(other);
  return join_groups(places, "; ", [&](const std::vector<int>& group, const std::string& place) {
    std::vector<int> in_job;
    for (const int other : group) {
      if (!job_ranks.empty() && job_ranks[other] >= 0) in_job.push_back(job_ranks[other]);
    }
    sort_ranks(in_job);
    return rank_list(group) + place +
           (in_job.empty() ? ""
                           : std::string(" (").append(rank_list(in_job)).append(" of the job)"));
  });
}

void Group::throw_timeout(std::vector<int> late) const {
  sort_ranks(late);
  throw Error(ErrorCode::timeout, "rank " + std::to_string(rank) + " timed out after " +
                                      number_text(std::chrono::duration<double>(timeout).count()) +
                                      " s waiting for " + locate(late) +
                                      " (MPX_TIMEOUT sets the limit)");
}

}  // namespace mpx::detail
