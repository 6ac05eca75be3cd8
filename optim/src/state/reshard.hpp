#pragma once

#include "state/optimizer.hpp"

namespace mpx::detail {

// Collective, between steps. Hands the state to the owners of these parts, bit for bit. Meanwhile a
// rank holds both shards and one parameter's masters. `what` names the caller's call in errors.
void reshard(std::string_view what, Optimizer& optimizer, std::span<const Part> parts);

}  // namespace mpx::detail
