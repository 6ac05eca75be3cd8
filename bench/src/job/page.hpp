#pragma once

#include <string>

#include "job/json.hpp"

namespace mpx::bench {

// A run's results as one HTML page, which loads nothing and has no script.
std::string page_of(const Json& run);

}  // namespace mpx::bench
