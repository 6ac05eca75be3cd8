// The file in which one rank tells the history of one communicator. It is JSON.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace mpx::detail {

struct Dump {
  // Calls in a row that were alike.
  struct Run {
    std::uint64_t first = 0;
    std::uint64_t last = 0;
    std::string call;             // "allreduce of 1000 bf16"
    std::uint64_t arguments = 0;  // Their hash, or 0 if this rank refused the call.
  };
  struct Place {
    std::string host;
    int job_rank = -1;  // As in a Group.
  };
  struct Wait {
    std::uint64_t call = 0;
    double since = 0;  // In seconds since 1970, as is `time`.
    double seconds = 0;
    std::map<int, Place> late = {};
  };

  std::uint64_t communicator = 0;
  int rank = 0;
  int ranks = 0;
  Place place;
  std::int64_t pid = 0;
  double time = 0;
  std::vector<Run> runs;     // Oldest first.
  std::optional<Wait> wait;  // One that is long and goes on, or has ended in the error.
  std::string error;         // The latest.
};

std::string id_text(std::uint64_t id);
// "0.25 s" or "600 s"
std::string seconds_text(double seconds);

// These throw an Error with the code `file` or `format`. A reader never sees half a file.
void write_dump(const Dump& dump, const std::filesystem::path& directory);
// From files, and from the dumps in directories.
std::vector<Dump> read_dumps(const std::vector<std::filesystem::path>& paths);

// Creates the directory if needed, and throws an Error unless it is writable. Returns its absolute
// path.
std::filesystem::path prepare_dump_directory(const std::filesystem::path& directory);

}  // namespace mpx::detail
