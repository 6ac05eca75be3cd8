#pragma once

#include "job/job.hpp"
#include "oracle/trial.hpp"

namespace mpx::bench {

// Collective. What this rank finds wrong with a trial that has run and given `flag`. Each rank
// verifies its share and they compare hashes, so the cost does not grow with the ranks. Only if
// the hashes differ does each verify all of its output, to say where.
oracle::Findings judge(const Job& job, oracle::Trial& trial, bool flag);

// Collective. The same under mscclpp's tolerances, where the ranks' results may differ.
oracle::Findings judge_loosely(const Job& job, oracle::Trial& trial);

// Collective. The findings of all ranks together. `first` is that of the lowest rank with any.
oracle::Findings combine(const Job& job, const oracle::Findings& mine);

}  // namespace mpx::bench
