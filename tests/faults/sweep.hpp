// Runs a scenario again and again, with one fault at each of its points in turn.
#pragma once

#include <cstdint>
#include <vector>

#include "faults/scenarios.hpp"

namespace mpx::test {

enum class Fault : std::uint8_t {
  // At each post and each wait of the victim's transport:
  throws,
  stalls,  // Until the others' deadline has passed.
  dies,    // By SIGKILL. The ranks are processes.
  // At each of several bytes of each message that the victim sends:
  flips_a_bit,
  // At each of the victim's allocations:
  lacks_memory_once,
  lacks_memory_for_good,
};

struct Layout {
  std::vector<int> hosts;  // By rank.
  Algorithm algorithm = Algorithm::automatic;
  std::size_t unsized = 0;  // As in a ThreadNetwork. It decides which handshake runs.
};

struct Tally {
  int points = 0;
  int failures = 0;  // Points at which some rank got an Error.
};

// Each rank must get an Error or the right bits, and a checkpoint must stay whole. After a lack of
// memory, each Error must say so, which means that no rank has waited out its deadline.
Tally sweep(const Scenario& scenario, Fault fault, const Layout& layout, int victim);

}  // namespace mpx::test
