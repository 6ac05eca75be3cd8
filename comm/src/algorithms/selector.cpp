#include "algorithms/selector.hpp"

#include <algorithm>
#include <functional>

namespace mpx::detail {

// Each is in its algorithm's file.
MakeAlgorithm make_peer;
MakeAlgorithm make_one_shot;
MakeAlgorithm make_eager_doubling;
MakeAlgorithm make_direct;
MakeAlgorithm make_hierarchical;
MakeAlgorithm make_recursive_doubling;

namespace {

// Of two that cost the same, the earlier wins. Every call is taken by direct exchange or by the
// hierarchical algorithm, of which the topology has exactly one.
constexpr std::array kListings = {
    Listing{"the peer kernel", make_peer, Algorithm::peer},
    Listing{"one-shot", make_one_shot},
    Listing{"eager recursive doubling", make_eager_doubling, Algorithm::doubling},
    Listing{"direct exchange", make_direct, Algorithm::direct},
    Listing{"the hierarchical algorithm", make_hierarchical, Algorithm::two_level},
    Listing{"recursive doubling", make_recursive_doubling, Algorithm::doubling},
};

}  // namespace

Selector::Selector(std::unique_ptr<Resources> resources, Algorithm forced, const Listing* trial)
    : resources_(std::move(resources)) {
  if (forced == Algorithm::two_level && !resources_->topology.hierarchical())
    forced = Algorithm::direct;
  const auto add = [&](const Listing& listing, bool is_forced) {
    if (auto made = listing.make(*resources_))
      choices_.push_back({std::move(made), listing.name, is_forced});
  };
  if (trial != nullptr) add(*trial, true);
  for (const Listing& listing : kListings) add(listing, listing.forced_by == forced);
  std::stable_partition(choices_.begin(), choices_.end(), std::mem_fn(&Choice::is_forced));
}

Selector::Choice& Selector::select(const Call& call) {
  Choice* cheapest = &choices_.front();
  std::optional<Cost> least;
  for (Choice& choice : choices_) {
    const std::optional<Cost> cost = choice.algorithm->cost(call);
    if (!cost || (least && *least <= *cost)) continue;
    if (*cost == 0 || choice.is_forced) return choice;
    cheapest = &choice;
    least = cost;
  }
  return *cheapest;
}

}  // namespace mpx::detail
