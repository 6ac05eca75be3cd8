// Floors: the minimum ranks, hosts and bandwidth that a run needs to pass.
#pragma once

#include <string>
#include <vector>

#include "job/json.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Reads the keys that floors need from the JSON of a run that passed. Throws a UsageError.
Json read_baseline(const std::string& path);

// A message for each floor that `run` misses, judged by the keys it has. `baseline` may be null.
std::vector<std::string> misses_of(const Json& run, const Floors& floors, const Json& baseline);

}  // namespace mpx::bench
