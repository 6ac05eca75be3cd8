#pragma once

#include <string>
#include <variant>

#include "job/settings.hpp"

namespace mpx::bench {

// Text to print, for --help or --version.
struct Notice {
  std::string text;
};

using Command = std::variant<Notice, SweepSettings, CheckSettings, StepSettings, ReplaySettings>;

// Throws a UsageError. It sets `paths` even then, as far as it has read.
Command parse_command(int argc, const char* const* argv, int ranks, ResultPaths& paths);

}  // namespace mpx::bench
