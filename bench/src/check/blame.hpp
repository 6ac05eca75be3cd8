// Tests of pairs: how to arrange them, and whom their failures point to. Members count from 0.
#pragma once

#include <span>
#include <vector>

namespace mpx::bench {

struct Pair {
  int first;
  int second;

  bool operator==(const Pair&) const = default;
};

// The first `most` rounds of a tournament, in each of which no member is in two pairs.
std::vector<std::vector<Pair>> tournament(int members, int most);

struct PairResult {
  Pair pair;
  bool failed;
};

struct Blame {
  std::vector<int> members;
  std::vector<Pair> pairs;  // Failures that no member explains: either one, or what joins them.
};

// A member is to blame if it fails with two partners that each pass with another.
Blame blame(std::span<const PairResult> results);

}  // namespace mpx::bench
