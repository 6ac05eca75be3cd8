// Diagnosing a stalled job, while it runs and afterwards.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "mpx/export.hpp"

namespace mpx {

/// A report of a wait that has lasted CommOptions::warn_after. It is repeated each time that the
/// wait's duration doubles.
struct LongWait {
  std::string call;  ///< The call's name and number, such as "allreduce #12".
  int rank = 0;
  std::vector<int> late;  ///< The ranks that it waits for, which may be waiting themselves.
  std::chrono::duration<double> waited = {};
  std::string message;  ///< A one-line description, with host names.
};

/// Sets the function that receives the long waits of all communicators, instead of the
/// `MPX_LOG=warn` log. An empty function removes it.
///
/// The handler runs on the waiting thread, which may belong to mpx, so it must return quickly and
/// call no collective. Its exceptions are ignored. Waits inside a custom Transport are reported
/// only if its `resumes_waits()` is true.
MPX_EXPORT void set_long_wait_handler(std::function<void(const LongWait&)> handler);

/// Writes the recent calls of each communicator in this process to a file in `directory`. The
/// directory is created if needed. Any thread may call it at any time, but a signal handler may
/// not. With CommOptions::history_dir, a long wait, a failure or a mismatch does this
/// automatically.
MPX_EXPORT void dump_history(const std::filesystem::path& directory);

/// The result of merge_history().
struct HistoryReport {
  /// Whether some rank is late, has failed, or made a different call from the others.
  bool found_fault = false;
  std::string text;
};

/// Merges the ranks' history dumps and reports which rank fell behind or made a different call, and
/// where. Each path is a dump or a directory of dumps. Throws an Error if there is no dump, or one
/// cannot be read.
MPX_EXPORT HistoryReport merge_history(const std::vector<std::filesystem::path>& paths);

}  // namespace mpx
