#pragma once

#include <string>
#include <vector>

#include "job/job.hpp"
#include "job/settings.hpp"
#include "mpx/communicator.hpp"
#include "replay/tally.hpp"

namespace mpx::bench {

struct Replay {
  std::size_t tensors = 0;
  std::size_t elements = 0;
  std::vector<std::string> notes;
  std::vector<Record> settings;  // As ReplaySettings::cases lists them.
  std::vector<Record> rings;     // Likewise for its dtypes.
};

// Collective. Sums the ranks' files under each setting. All ranks get the same result, and the same
// UsageError for a fault in any file. `job` is null if the ranks are threads of one process.
Replay replay(const Communicator& comm, const ReplaySettings& settings, const Job* job);

}  // namespace mpx::bench
