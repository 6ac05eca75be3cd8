// What every command's output has in common.
#pragma once

#include <set>
#include <string>

#include "job/job.hpp"
#include "job/results.hpp"
#include "mpx/communicator.hpp"

namespace mpx::bench {

// Rank 0's tables and results. On other ranks nothing is written.
class Report {
 public:
  // Collective. Refuses a path that cannot be written now, rather than after the run.
  Report(const Job& job, const std::string& command, const Floors& floors = {});

  [[gnu::format(printf, 2, 3)]] void print(const char* format, ...) const;

  // The version, processor, GPU, ranks and hosts, and why any combinations are left out.
  void introduce(const Communicator& comm, const std::set<std::string>& left_out);

  Json& json() { return json_; }

  // Whether a floor or a results file needs the bandwidth.
  [[nodiscard]] bool wants_bandwidth() const;
  // Adds a point to the plot. Floors judge the lowest at the largest size, which `of` describes.
  void add_bandwidth(const std::string& series, std::size_t bytes, double busbw,
                     const std::string& of);
  // Collective. How long each host's ranks have waited in these communicators.
  void add_waits(std::span<const Communicator> comms);
  // Prints the floors that have been missed since the last call. Returns all misses so far as
  // one line, which is empty if there are none.
  std::string check_floors();

  // Collective. Writes the results.
  void finish();

 private:
  const Job& job_;
  Results& results_;
  Floors floors_;
  Json baseline_;
  Json json_;
  std::size_t largest_ = 0;
  std::set<std::string> printed_misses_;
};

std::size_t count_hosts(const Communicator& comm);

// The algorithm that moves the job's buffers. Shared memory is never used for device buffers.
std::string algorithm_of(const Communicator& comm);

}  // namespace mpx::bench
