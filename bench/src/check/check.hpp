#pragma once

#include "job/job.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Collective. Returns whether every result had the contract's bits.
bool run_check(Job& job, const CheckSettings& settings);

}  // namespace mpx::bench
