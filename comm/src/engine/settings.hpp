// A communicator's options, with the environment applied. No other file reads the environment.
#pragma once

#include <chrono>
#include <string>

#include "mpx/options.hpp"

namespace mpx::detail {

struct Settings {
  std::chrono::nanoseconds timeout = std::chrono::minutes(10);  // MPX_TIMEOUT
  Algorithm algorithm = Algorithm::automatic;                   // MPX_ALGORITHM
  bool log = false;                                             // MPX_LOG
  bool check_arguments = true;                                  // MPX_CHECK_ARGUMENTS
  int ranks_per_host = 0;                                       // MPX_RANKS_PER_HOST
  std::string nccl;                                             // MPX_NCCL
  Device device;
  // What is invalid, if anything. It is not thrown here, since every rank has to hear of it.
  std::string fault;

  static Settings resolve(const CommOptions& options);

  // Writes a line to standard error if MPX_LOG asks for it.
  void explain(const std::string& choice) const;
};

// For what comes before set-up. If it cannot be had, it is the default.
std::chrono::nanoseconds timeout_of(const CommOptions& options) noexcept;

}  // namespace mpx::detail
