// What a job can say about a stall, while it lasts and afterwards.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "mpx/export.hpp"

namespace mpx {

/// A wait that has lasted CommOptions::warn_after, or twice as long as at its last report.
struct LongWait {
  std::string call;  ///< Such as "allreduce #12".
  int rank = 0;
  std::vector<int> late;  ///< The ranks that it waits for, which may be waiting themselves.
  std::chrono::duration<double> waited = {};
  std::string message;  ///< All that in one line, with the hosts.
};

/// The handler gets the long waits of all communicators, in place of `MPX_LOG=warn`. An empty one
/// removes it. It runs on the thread that waits, which may be one of mpx's, so it must be brief and
/// call no collective. What it throws is ignored.
///
/// Waits inside a Transport of your own are reported only if it `resumes_waits()`.
MPX_EXPORT void set_long_wait_handler(std::function<void(const LongWait&)> handler);

/// Writes the last calls of each of this process's communicators, to a file each in `directory`,
/// which is made if need be. Any thread may call it at any time, but not a signal handler. With
/// CommOptions::history_dir, a long wait, a failure or a mismatch does this by itself.
MPX_EXPORT void dump_history(const std::filesystem::path& directory);

struct HistoryReport {
  /// Whether some rank is late, has failed, or has made another call than the rest.
  bool found_fault = false;
  std::string text;
};

/// Merges the ranks' dumps, given as files or as their directories, and says who fell behind or
/// went another way, and at which call. Throws an Error if there is none, or one cannot be read.
MPX_EXPORT HistoryReport merge_history(const std::vector<std::filesystem::path>& paths);

}  // namespace mpx
