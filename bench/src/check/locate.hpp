#pragma once

#include "job/job.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Collective. Names the hosts and ranks that corrupt data or are slow, and returns whether there
// are none and every floor was met.
bool run_locate(Job& job, const CheckSettings& settings);

}  // namespace mpx::bench
