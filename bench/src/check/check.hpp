#pragma once

#include "job/job.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Collective. Returns whether every result was right and every floor was met.
bool run_check(Job& job, const CheckSettings& settings);

}  // namespace mpx::bench
