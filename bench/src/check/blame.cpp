#include "check/blame.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace mpx::bench {

// A round robin by the circle method: one member is fixed and the others rotate. With an odd
// number, the fixed member is a dummy, and its partner sits the round out.
std::vector<std::vector<Pair>> tournament(int members, int most) {
  const int circle = members % 2 == 0 ? members - 1 : members;
  std::vector<std::vector<Pair>> rounds(members < 2 ? 0 : std::min(circle, most));
  for (int round = 0; round < std::ssize(rounds); ++round) {
    if (circle < members) rounds[round].push_back({round, circle});
    for (int apart = 1; 2 * apart < circle; ++apart) {
      const auto [low, high] =
          std::minmax({(round + apart) % circle, (round + circle - apart) % circle});
      rounds[round].push_back({low, high});
    }
  }
  return rounds;
}

Blame blame(std::span<const PairResult> results) {
  std::set<int> passed;
  for (const auto& [pair, failed] : results) {
    if (!failed) passed.insert({pair.first, pair.second});
  }
  // The worst is removed first, so that a good member is not blamed for meeting two flaky ones.
  Blame verdict;
  for (const auto& [pair, failed] : results) {
    if (failed) verdict.pairs.push_back(pair);
  }
  for (;;) {
    std::map<int, int> witnesses;
    for (const auto& [first, second] : verdict.pairs) {
      if (passed.contains(second)) ++witnesses[first];
      if (passed.contains(first)) ++witnesses[second];
    }
    const auto worst =
        std::ranges::max_element(witnesses, {}, [](auto entry) { return entry.second; });
    if (worst == witnesses.end() || worst->second < 2) break;
    const int member = verdict.members.emplace_back(worst->first);
    std::erase_if(verdict.pairs,
                  [&](Pair pair) { return pair.first == member || pair.second == member; });
  }
  std::ranges::sort(verdict.members);
  return verdict;
}

}  // namespace mpx::bench
