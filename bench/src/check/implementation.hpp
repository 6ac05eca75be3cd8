#pragma once

#include <string>
#include <vector>

#include "job/job.hpp"
#include "job/settings.hpp"
#include "oracle/suite.hpp"
#include "oracle/trial.hpp"

namespace mpx::bench {

// What the checker puts to the test: one of mpx's algorithms, or the cluster's own allreduce.
class Implementation {
 public:
  // Collective. `comm` is over the job's ranks.
  Implementation(Job& job, Impl impl, const Communicator& comm);

  [[nodiscard]] std::string name() const;
  // Why it cannot run the case, or nothing.
  [[nodiscard]] std::string lacks(const oracle::Case& subject) const;
  [[nodiscard]] std::vector<oracle::Problem> problems(const oracle::Case& subject,
                                                      std::uint64_t seed) const;

  // These are collective. The first returns the flag, and waits for a device.
  bool run(const oracle::Trial& trial) const;
  // Runs it from fresh inputs. What this rank finds wrong says where, and how to repeat it.
  oracle::Findings examine(oracle::Trial& trial, std::uint64_t seed) const;

 private:
  Job& job_;
  Impl impl_;
  Communicator comm_;
};

}  // namespace mpx::bench
