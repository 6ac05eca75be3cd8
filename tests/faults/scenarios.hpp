// The operations that the sweeps put faults into. A new collective operation adds one scenario
// here.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <ostream>
#include <vector>

#include "mpx/mpx.hpp"

namespace mpx::test {

// What a scenario runs on.
class Rank {
 public:
  virtual ~Rank() = default;

  // Collective. The communicator lives until all ranks have ended.
  virtual Communicator connect() = 0;
  // Likewise, over this rank and the next or the one before, or else alone.
  virtual Communicator connect_pair() = 0;
  // Runs `operation` with the fault armed. Returns false if it threw an Error.
  virtual bool under_fault(const std::function<void()>& operation) = 0;

  std::filesystem::path directory;
};

struct Scenario {
  const char* name;
  // Runs on each rank, and checks every bit if the operation succeeds.
  void (*run)(Rank& rank);
  // Whether the directory starts with a checkpoint of step 1, which it may replace with step 2.
  bool has_checkpoint = false;
};

inline std::ostream& operator<<(std::ostream& stream, const Scenario& scenario) {
  return stream << scenario.name;
}

const std::vector<Scenario>& all_scenarios();

// These run on one rank. The second checks every bit, and returns the step.
void save_step(const std::filesystem::path& directory, int step);
int load_step(const std::filesystem::path& directory);

}  // namespace mpx::test
