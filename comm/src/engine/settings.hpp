// A communicator's options, with the environment applied. No other file of this layer reads an MPX_
// variable.
#pragma once

#include <chrono>
#include <string>

#include "comm/agreement.hpp"
#include "comm/tuning.hpp"
#include "mpx/options.hpp"

namespace mpx::detail {

enum class LogLevel : std::uint8_t { off, warn, info };

struct Settings {
  std::chrono::nanoseconds timeout = std::chrono::minutes(10);    // MPX_TIMEOUT
  Algorithm algorithm = Algorithm::automatic;                     // MPX_ALGORITHM
  Compress compress = Compress::automatic;                        // MPX_COMPRESS
  bool over_tcp = false;                                          // MPX_TRANSPORT
  LogLevel log = LogLevel::off;                                   // MPX_LOG
  bool check_arguments = true;                                    // MPX_CHECK_ARGUMENTS
  int ranks_per_host = 0;                                         // MPX_RANKS_PER_HOST
  std::string nccl;                                               // MPX_NCCL
  std::chrono::nanoseconds warn_after = std::chrono::minutes(1);  // MPX_WARN_AFTER
  std::string history_dir;                                        // MPX_HISTORY_DIR
  Device device;
  Tuning tuning;
  Fault fault;  // What is invalid. It is not thrown here, since every rank has to hear of it.

  static Settings resolve(const CommOptions& options, const Tuning& defaults = {}) noexcept;

  // What must be the same on all ranks.
  void describe(Fingerprint& fingerprint) const;
  // Writes a line to standard error if MPX_LOG asks for it.
  void write_log(const std::string& line, LogLevel level = LogLevel::info) const;
};

// Strips the spaces, carriage returns and quotes that .env files leave around a value.
std::string_view trimmed(std::string_view text);

// This process's rank according to torchrun, mpirun or Slurm, or -1.
int launchers_rank();
// The same for its rank on its host.
int launchers_local_rank();

// MPX_SOCKET_IFNAME, or else GLOO_SOCKET_IFNAME. Empty if neither is set.
std::string_view socket_interface();

// Throws an Error unless it is above 0.
std::chrono::nanoseconds checked_timeout(double seconds, const char* name = "the timeout");

}  // namespace mpx::detail
