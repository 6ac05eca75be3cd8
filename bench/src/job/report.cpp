#include "job/report.hpp"

#include <cstdarg>

#include "job/floors.hpp"
#include "mpx/mpx.hpp"
#include "oracle/wire_bound.hpp"

namespace mpx::bench {
namespace {

std::string mpi_library() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.substr(0, text.find_first_of(std::string_view(",\n\0", 3)));
}

}  // namespace

Report::Report(const Job& job, const std::string& command, const Floors& floors)
    : job_(job), results_(job.witness().results()), floors_(floors), json_({{"command", command}}) {
  results_.describe(json_);
  std::string fault = job_.is_first() ? results_.begin() : "";
  try {
    if (job_.is_first() && fault.empty() && !results_.baseline().empty())
      baseline_ = read_baseline(results_.baseline());
  } catch (const UsageError& error) {
    fault = error.what();
  }
  job_.refuse_if(fault);
  const std::string text = job_.first_text(job_.is_first() ? baseline_.dump() : "");
  baseline_ = Json::parse(text);
}

void Report::print(const char* format, ...) const {
  if (!job_.is_first()) return;
  std::va_list arguments;
  va_start(arguments, format);
  std::vfprintf(results_.text(), format, arguments);
  va_end(arguments);
  std::fflush(results_.text());
}

void Report::introduce(const Communicator& comm, const std::set<std::string>& left_out) {
  std::vector<std::string> hosts;
  hosts.reserve(comm.size());
  for (int rank = 0; rank < comm.size(); ++rank) hosts.push_back(comm.host(rank));
  json_["version"] = version();
  json_["simd"] = simd_target();
  json_["mpi"] = mpi_library();
  json_["ranks"] = comm.size();
  json_["hosts"] = hosts;
  print("# mpx-bench %s  ranks: %d  hosts: %zu  SIMD: %s  MPI: %s\n",
        std::string(version()).c_str(), comm.size(), count_hosts(comm),
        std::string(simd_target()).c_str(), mpi_library().c_str());
  json_["device"] = to_string(Device{comm.device().type});
  if (job_.gpu() != nullptr) {
    json_["gpu"] = job_.gpu()->name();
    print("# GPU: %s  timed with CUDA events\n", job_.gpu()->name().c_str());
  }
  for (const std::string& reason : left_out) print("# Left out: %s\n", reason.c_str());
  if (!job_.witness().mailbox().works())
    print("# UDP between the ranks is blocked, so a rank that stops cannot be identified\n");
  results_.describe(json_);
  check_floors();
}

bool Report::wants_bandwidth() const {
  return results_.are_wanted() || floors_.busbw > 0 || !baseline_.is_null();
}

void Report::add_bandwidth(const std::string& series, std::size_t bytes, double busbw,
                           const std::string& of) {
  json_["bandwidth"].push_back({{"series", series}, {"size", bytes}, {"busbw", busbw}});
  if (json_.contains("busbw") &&
      (bytes < largest_ || (bytes == largest_ && json_["busbw"] <= busbw)))
    return;
  largest_ = bytes;
  json_.update({{"busbw", busbw}, {"busbw_of", of}});
}

void Report::add_waits(std::span<const Communicator> comms) {
  std::vector<double> seconds(job_.size());
  for (const Communicator& comm : comms)
    seconds[job_.rank()] += std::chrono::duration<double>(comm.counters().waiting).count();
  job_.reduce(seconds, MPI_SUM);
  for (const std::vector<int>& ranks : oracle::ranks_by_host(comms[0])) {
    double mean = 0;
    for (const int rank : ranks) mean += seconds[rank] / static_cast<double>(ranks.size());
    json_["waiting_seconds"][comms[0].host(ranks[0])] = mean;
  }
}

std::string Report::check_floors() {
  const std::vector<std::string> misses = misses_of(json_, floors_, baseline_);
  std::string line;
  for (const std::string& miss : misses) {
    line += (line.empty() ? "" : "; ") + miss;
    if (printed_misses_.insert(miss).second) print("# MISSED: %s\n", miss.c_str());
  }
  json_["misses"] = misses;
  return line;
}

// The barrier keeps a pass from being written if some rank stops before the end.
void Report::finish() {
  job_.barrier();
  job_.refuse_if(job_.is_first() ? results_.finish(json_) : "");
}

std::size_t count_hosts(const Communicator& comm) { return oracle::ranks_by_host(comm).size(); }

std::string algorithm_of(const Communicator& comm) {
  const bool unused = comm.algorithm() == Algorithm::shm && comm.device() != Device::cpu();
  return std::string(to_string(unused ? Algorithm::automatic : comm.algorithm()));
}

}  // namespace mpx::bench
