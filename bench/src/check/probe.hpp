#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "check/implementation.hpp"
#include "job/job.hpp"
#include "job/report.hpp"
#include "job/settings.hpp"

namespace mpx::bench {

// Some of the job's ranks, with those of one host together.
using Group = std::vector<int>;

struct ProbeResult {
  std::uint64_t mismatches = 0;
  double seconds = 0;  // Of the quickest of several allreduces.
  std::string first;   // The first mismatch.
};

// Collective. Checks and times each group on a communicator of its own, all at once. No rank is in
// two, and every rank gets all results. `world` is over the job's ranks.
std::vector<ProbeResult> probe(const Job& job, const Communicator& world,
                               const CheckSettings& settings, const std::vector<Group>& groups);

// Collective. Times allreduces up to probe_bytes(), if the report wants them.
void measure_bandwidth(const Job& job, const Implementation& implementation, Report& report);

// The length of the allreduce that is timed.
std::size_t probe_bytes(const Job& job);

}  // namespace mpx::bench
