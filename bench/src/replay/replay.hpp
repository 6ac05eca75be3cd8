#pragma once

#include "job/job.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Collective. Prints what each setting does to the gradients in the files. The job has a rank for
// each file, or a single one, whose threads then stand for them.
void run_replay(Job& job, const ReplaySettings& settings);

}  // namespace mpx::bench
