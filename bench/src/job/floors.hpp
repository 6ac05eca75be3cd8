// What a run must reach to pass, besides being right.
#pragma once

#include <string>
#include <vector>

#include "job/json.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Of an earlier run that passed, the keys that floors judge. Throws a UsageError.
Json read_baseline(const std::string& path);

// What the keys that `run` has so far fall short of. `baseline` may be null.
std::vector<std::string> misses_of(const Json& run, const Floors& floors, const Json& baseline);

}  // namespace mpx::bench
