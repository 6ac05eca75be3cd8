#include "state/partition.hpp"

#include <algorithm>
#include <numeric>

namespace mpx::detail {

std::vector<Part> partition(std::span<const std::size_t> counts, int ranks, std::size_t unit,
                            Runs kind) {
  constexpr std::size_t kShortestRun = std::size_t{1} << 20;
  constexpr std::size_t kMostLaps = 64;
  const std::size_t total = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
  std::size_t laps = std::clamp<std::size_t>(total / ranks / kShortestRun, 1, kMostLaps);
  if (kind == Runs::bounded) laps = std::max(laps, total / ranks / (2 * kShortestRun));
  if (ranks == 1) laps = 1;
  const std::size_t runs = laps * ranks;
  const auto ideal_end = [&](std::size_t run) {
    return (run + 1) * (total / runs) + std::min(run + 1, total % runs);
  };

  std::vector<Part> parts;
  std::size_t run = 0;
  std::size_t start = 0;  // Of the parameter, among all elements.
  for (std::size_t parameter = 0; parameter < counts.size(); start += counts[parameter++]) {
    const std::size_t count = counts[parameter];
    for (std::size_t first = 0; first < count;) {
      const std::size_t wanted = std::max(ideal_end(run), start) - start;
      const std::size_t end =
          wanted >= count ? count : std::min(count, (wanted + unit / 2) / unit * unit);
      if (end > first)
        parts.push_back({parameter, first, end - first, static_cast<int>(run % ranks)});
      first = std::max(first, end);
      if (wanted < count) ++run;
    }
  }
  parts.shrink_to_fit();
  return parts;
}

}  // namespace mpx::detail
