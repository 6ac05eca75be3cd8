// Which rank keeps which elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace mpx::detail {

// A run of one parameter's elements that one rank keeps.
struct Part {
  std::size_t parameter = 0;
  std::size_t first = 0;
  std::size_t count = 0;
  int owner = 0;

  bool operator==(const Part&) const = default;
};

enum class Runs : std::uint8_t {
  bounded,  // Each has at most about 2^21 elements.
  few,      // The same, up to 64 laps. Stored error feedback is laid out by these.
};

// Lays the parameters end to end, cuts them into equal runs, and assigns the runs to the ranks
// round-robin. One round is a lap. So the ranks share the work of any large bucket of adjacent
// parameters, and there are few parts on any number of ranks. Cuts fall on multiples of `unit`
// within a parameter. The parts are returned in order.
std::vector<Part> partition(std::span<const std::size_t> counts, int ranks, std::size_t unit,
                            Runs kind);

}  // namespace mpx::detail
