#include "job/memory.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>

namespace mpx::bench {
namespace {

long long status_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  long long kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == key) status >> kibibytes;
  }
  return kibibytes * 1024;
}

}  // namespace

void MemoryMeter::start() {
  // This resets the high-water mark.
  works_ = works_ && (std::ofstream("/proc/self/clear_refs") << "5" << std::flush).good();
  at_start_ = status_bytes("VmRSS:");
}

void MemoryMeter::stop() {
  peak_ = std::max(peak_, held_ + status_bytes("VmHWM:") - at_start_);
  held_ += std::max(0LL, status_bytes("VmRSS:") - at_start_);
}

std::optional<std::size_t> MemoryMeter::peak_bytes() const {
  return works_ ? std::optional<std::size_t>(peak_) : std::nullopt;
}

void require_memory(const Job& job, const Communicator& comm, const std::string& what, double bytes,
                    double beside_gpu) {
  const std::string& host = comm.host(comm.rank());
  double needed = 0;
  for (int rank = 0; rank < comm.size(); ++rank)
    needed += comm.host(rank) != host ? 0 : job.gpu() != nullptr ? beside_gpu : bytes;
  const auto available = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const auto mebibytes = [](double size) {
    return std::to_string(std::llround(size / 0x1p20)) + " MiB";
  };
  job.refuse_if(needed <= available ? ""
                                    : what + " needs " + mebibytes(needed) + " on " + host +
                                          ", which has " + mebibytes(available));
  if (job.gpu() == nullptr) return;
  const auto free = static_cast<double>(job.gpu()->free_bytes());
  job.refuse_if(bytes <= free
                    ? ""
                    : what + " needs " + mebibytes(bytes) + " on " + to_string(comm.device()) +
                          " of " + host + ", which has " + mebibytes(free) + " free");
}

}  // namespace mpx::bench
