#include "job/report.hpp"

#include <cerrno>
#include <cstdarg>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "mpx/mpx.hpp"
#include "oracle/wire_bound.hpp"

namespace mpx::bench {
namespace {

std::string cannot_write(const std::string& path) {
  return "cannot write " + path + ": " + std::generic_category().message(errno);
}

// No JSON has a zero byte, and the length that starts a safetensors file has several.
bool is_binary_file(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(8, ' ');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start.find('\0') != std::string::npos;
}

std::string mpi_library() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.substr(0, text.find_first_of(std::string_view(",\n\0", 3)));
}

}  // namespace

Report::Report(const Job& job, const std::string& command, std::string json_path)
    : job_(job), path_(std::move(json_path)), json_({{"command", command}}) {
  std::string fault;
  if (job_.is_first() && !path_.empty()) {
    // Appending nothing leaves an earlier result as it is, should this run not finish.
    std::error_code ignored;
    const bool existed = std::filesystem::exists(std::filesystem::symlink_status(path_, ignored));
    if (!std::ofstream(path_, std::ios::app)) fault = cannot_write(path_);
    if (is_binary_file(path_)) fault = "-J would overwrite " + path_ + ", which is not JSON";
    if (!existed) std::filesystem::remove(path_, ignored);
  }
  job_.refuse_if(fault);
}

void Report::print(const char* format, ...) const {
  if (!job_.is_first()) return;
  std::va_list arguments;
  va_start(arguments, format);
  std::vprintf(format, arguments);
  va_end(arguments);
  std::fflush(stdout);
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
}

void Report::finish() {
  std::string fault;
  if (job_.is_first() && !path_.empty()) {
    std::ofstream file(path_);
    file << json_.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
    file.close();
    if (!file) fault = cannot_write(path_);
  }
  job_.refuse_if(fault);
}

std::size_t count_hosts(const Communicator& comm) { return oracle::ranks_by_host(comm).size(); }

std::string algorithm_of(const Communicator& comm) {
  const bool unused = comm.algorithm() == Algorithm::shm && comm.device() != Device::cpu();
  return std::string(to_string(unused ? Algorithm::automatic : comm.algorithm()));
}

}  // namespace mpx::bench
