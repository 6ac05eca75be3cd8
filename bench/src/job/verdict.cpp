#include "job/verdict.hpp"
#include "oracle/tolerance.hpp"

#include <array>

namespace mpx::bench {

using oracle::Findings;
using oracle::Trial;

Findings judge(const Job& job, Trial& trial, bool flag) {
  Findings findings = trial.verify(Trial::Scope::share);
  const std::uint64_t hash = trial.hash();
  std::array<std::uint64_t, 4> shared = {hash, ~hash, findings.expects_flag ? 1U : 0U,
                                         findings.allows_flag ? 1U : 0U};
  job.reduce(shared, MPI_BOR);
  if ((shared[0] & shared[1]) != 0) {
    findings = trial.verify(Trial::Scope::all);
    // Then they differ within a wire's bound, or a hash or an output was damaged after the call.
    if (!job.any(findings.mismatches > 0)) findings.add_fault("the ranks' hashes differ");
  }
  if (flag ? shared[2] == 0 && shared[3] == 0 : shared[2] != 0) {
    findings.add_fault(flag ? "found_inf: got true, expected false"
                            : "found_inf: got false, expected true");
  }
  return findings;
}

Findings judge_loosely(const Job& job, Trial& trial) {
  const Findings share = by_mscclpp_tolerance(trial, Trial::Scope::share).value();
  return job.all_same(trial.hash()) ? share
                                    : by_mscclpp_tolerance(trial, Trial::Scope::all).value();
}

Findings combine(const Job& job, const Findings& mine) {
  std::array<std::uint64_t, 2> counts = {mine.compared, mine.mismatches};
  job.reduce(counts, MPI_SUM);
  Findings all;
  all.compared = counts[0];
  all.mismatches = counts[1];
  if (all.mismatches == 0) return all;
  all.max_difference = job.reduced(mine.max_difference, MPI_MAX);
  all.total_difference = job.reduced(mine.total_difference, MPI_SUM);
  all.first = job.first_text(mine.first);
  return all;
}

}  // namespace mpx::bench
