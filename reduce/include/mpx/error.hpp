#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "mpx/export.hpp"

namespace mpx {

enum class ErrorCode {
  invalid_argument = 1,  ///< Some rank's own arguments are wrong. The communicator stays usable.
  mismatch = 2,          ///< The ranks' arguments disagree. The communicator stays usable.
  timeout = 3,           ///< A rank did not answer in time. The communicator has failed.
  transport = 4,         ///< The transport reported a fault. The communicator has failed.
  aborted = 5,           ///< The communicator failed in an earlier call, or was interrupted.
  system = 6,            ///< The operating system refused a resource.
  diverged = 7,          ///< The loss scaler's limit on consecutive skipped steps was reached.
  file = 8,              ///< A file is missing, or cannot be read or written.
  format = 9,            ///< Stored data is damaged, is not mpx's, or is from a newer version.
  device = 10,           ///< No usable GPU, or a fault in CUDA. A communicator has then failed.
};

/// The enumerator's name.
MPX_EXPORT std::string_view to_string(ErrorCode code);

/// What mpx throws. Overflow is not an error: see Result::found_inf().
class MPX_EXPORT Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace mpx
