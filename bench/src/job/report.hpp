// What every command's output has in common.
#pragma once

#include <cstdio>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "job/job.hpp"
#include "mpx/communicator.hpp"

namespace mpx::bench {

using Json = nlohmann::ordered_json;

// Rank 0's standard output, and the JSON file. On other ranks nothing is written.
class Report {
 public:
  // Collective. Refuses a path that cannot be written now, rather than after the run.
  Report(const Job& job, const std::string& command, std::string json_path);

  [[gnu::format(printf, 2, 3)]] void print(const char* format, ...) const;

  // The version, processor, GPU, ranks and hosts, and why any combinations are left out.
  void introduce(const Communicator& comm, const std::set<std::string>& left_out);

  Json& json() { return json_; }

  // Collective. Writes the file.
  void finish();

 private:
  const Job& job_;
  std::string path_;
  Json json_;
};

std::size_t count_hosts(const Communicator& comm);

// The one that moves the job's buffers. Shared memory never moves a device's.
std::string algorithm_of(const Communicator& comm);

}  // namespace mpx::bench
