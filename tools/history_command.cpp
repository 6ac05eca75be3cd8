#include <algorithm>
#include <iostream>

#include "commands.hpp"
#include "mpx/diagnostics.hpp"

namespace mpx {
namespace {

constexpr const char* kHistoryUsage =
    R"(Merges the ranks' histories, and says which rank fell behind or made a different call, and where.

Usage: mpx-history PATH...

  PATH  The directory that a job had as MPX_HISTORY_DIR, or some of its files

The newest communicator comes first. The exit status is 0 if all is well, 1 if it has found a fault,
and 2 if it cannot tell.
)";

int refuse(const std::string& why) {
  std::cerr << "mpx-history: " << why << "\n";
  return 2;
}

}  // namespace

int history_command(const std::vector<std::string>& arguments) {
  if (std::ranges::count(arguments, "--help") + std::ranges::count(arguments, "-h") != 0) {
    std::cout << kHistoryUsage << std::flush;
    return 0;
  }
  if (arguments.empty()) return refuse("the directory of the dumps is missing (see --help)");
  for (const std::string& word : arguments) {
    if (word.starts_with('-')) return refuse("there is no flag " + word + " (see --help)");
  }
  try {
    const HistoryReport report = merge_history({arguments.begin(), arguments.end()});
    if (!(std::cout << report.text << std::flush)) return 2;
    return report.found_fault ? 1 : 0;
  } catch (const std::exception& error) {
    return refuse(error.what());
  }
}

}  // namespace mpx
