#pragma once

#include "job/job.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Collective. Times the optimizer's step on each model. Returns whether all its weights were right.
bool run_step(Job& job, const StepSettings& settings);

}  // namespace mpx::bench
