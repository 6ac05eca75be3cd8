#include "support/expectations.hpp"

#include "support/target.hpp"

namespace mpx::test {

std::string error_of(ErrorCode code, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

void expect_right(const Communicator& comm, const oracle::Problem& problem) {
  oracle::Trial trial(problem, comm.rank());
  expect_right(trial, trial.run(comm));
}

void expect_right(oracle::Trial& trial, bool flag) {
  const oracle::Problem& problem = trial.problem();
  oracle::Findings findings = trial.verify(oracle::Trial::Scope::all);
  EXPECT_EQ(findings.mismatches, 0) << findings.first << "\n" << describe(problem);

  // The flag of a reduce_scatter also covers what other ranks keep.
  for (const oracle::BufferSpec& spec : problem.buffers) {
    if (problem.collective != oracle::Collective::reduce_scatter) break;
    oracle::Data data(problem, spec);
    for (std::size_t i = 0; i < std::min(spec.count, spec.period) && !findings.expects_flag; ++i) {
      findings.expects_flag = data.expected(i).flagged;
    }
  }
  EXPECT_EQ(flag, findings.expects_flag || (flag && findings.allows_flag)) << describe(problem);
}

void expect_usable(const Communicator& comm) {
  for (const std::size_t count : {3, 20'000}) {
    expect_right(comm, {.ranks = comm.size(),
                        .buffers = {{.count = count, .seed = count, .period = 211}},
                        .memory = target().memory});
  }
}

}  // namespace mpx::test
