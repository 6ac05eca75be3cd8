#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "job/job.hpp"

namespace mpx::bench {

// Adds up how far this process's resident memory rises between each start() and stop(), as the
// kernel counts it. That takes in MPI's own growth, code, and peers' shared pages once read.
class MemoryMeter {
 public:
  void start();
  void stop();

  // Nothing where the kernel does not tell.
  [[nodiscard]] std::optional<std::size_t> peak_bytes() const;

 private:
  bool works_ = true;
  long long at_start_ = 0;
  long long held_ = 0;
  long long peak_ = 0;
};

// Collective. Throws a UsageError if a host lacks `bytes` per rank, since the kernel would
// overcommit and later kill a process. With a GPU, the GPU needs `bytes` and the host needs
// `beside_gpu` per rank.
void require_memory(const Job& job, const Communicator& comm, const std::string& what, double bytes,
                    double beside_gpu = 0);

}  // namespace mpx::bench
