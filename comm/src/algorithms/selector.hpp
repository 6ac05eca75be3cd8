#pragma once

#include <bitset>

#include "algorithms/algorithm.hpp"

namespace mpx::detail {

struct Listing {
  std::string_view name;
  MakeAlgorithm* make;
  std::optional<Algorithm> forced_by = {};
};

// The algorithms for one kind of memory, and the choice among them.
class Selector {
 public:
  struct Choice {
    std::unique_ptr<CollectiveAlgorithm> algorithm;
    std::string_view name;
    bool is_forced = false;
    std::bitset<kMostCollectives> logged = {};
  };

  Selector(std::unique_ptr<Resources> resources, Algorithm forced, const Listing* trial);
  [[nodiscard]] Resources& resources() const { return *resources_; }

  // A forced algorithm if it takes the call, and otherwise the cheapest that does.
  Choice& select(const Call& call);
  void connect(Stream stream) const {
    for (const Choice& choice : choices_) choice.algorithm->connect(stream);
  }

 private:
  std::unique_ptr<Resources> resources_;
  std::vector<Choice> choices_;
};

}  // namespace mpx::detail
