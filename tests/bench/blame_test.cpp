#include "check/blame.hpp"

#include <gmock/gmock.h>

#include <functional>
#include <set>

namespace mpx::bench {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Blame blame_among(int members, const std::function<bool(Pair)>& fails) {
  std::vector<PairResult> results;
  for (const auto& round : tournament(members, 5)) {
    for (const Pair pair : round) results.push_back({pair, fails(pair)});
  }
  return blame(results);
}

TEST(Tournament, HasEveryPairOnceAndNobodyTwiceInARound) {
  for (int members = 1; members < 12; ++members) {
    std::multiset<std::pair<int, int>> pairs;
    for (const auto& round : tournament(members, 100)) {
      std::set<int> busy;
      for (const auto& [first, second] : round) {
        EXPECT_TRUE(0 <= first && first < second && second < members);
        EXPECT_TRUE(busy.insert(first).second && busy.insert(second).second);
        pairs.emplace(first, second);
      }
    }
    EXPECT_EQ(pairs.size(), members * (members - 1) / 2);
    EXPECT_EQ(std::set(pairs.begin(), pairs.end()).size(), pairs.size());
  }
}

TEST(Blame, FindsAnyOneOrTwoBadMembers) {
  for (const int members : {4, 5, 8, 33}) {
    for (int one = 0; one < members; ++one) {
      for (int other = one; other < members; ++other) {
        const std::set bad = {one, other};
        const Blame verdict = blame_among(members, [&](Pair pair) {
          return bad.contains(pair.first) || bad.contains(pair.second);
        });
        EXPECT_THAT(verdict.members, testing::ElementsAreArray(bad));
        EXPECT_THAT(verdict.pairs, IsEmpty());
      }
    }
  }
}

TEST(Blame, NamesThePairWhereItCannotTell) {
  const Blame link = blame_among(4, [](Pair pair) { return pair == Pair{1, 3}; });
  EXPECT_THAT(link.members, IsEmpty());
  EXPECT_THAT(link.pairs, ElementsAre(Pair{1, 3}));
  const Blame all = blame_among(3, [](Pair /*pair*/) { return true; });
  EXPECT_THAT(all.members, IsEmpty());
  EXPECT_EQ(all.pairs.size(), 3);
}

}  // namespace
}  // namespace mpx::bench
