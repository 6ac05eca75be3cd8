#pragma once

#include "job/job.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Collective. Prints the table of nccl-tests. Returns whether every checked result was right and
// every floor was met.
bool run_sweep(Job& job, const SweepSettings& settings);

}  // namespace mpx::bench
