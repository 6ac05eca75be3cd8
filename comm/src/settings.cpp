#include "settings.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "comm/assemble.hpp"
#include "mpx/error.hpp"
#include "reduce/arguments.hpp"
#include "reduce/names.hpp"

namespace mpx::detail {
namespace {

// Passes the value of a variable, unless it is unset or empty, to `use`.
template <class Use>
void with_variable(const char* name, const Use& use) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return;
  try {
    use(std::string_view(value));
  } catch (const Error& error) {
    refuse(std::string(name) + ": " + error.what());
  }
}

template <class Number>
Number parse_number(std::string_view text, const char* unit) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) {
    refuse("'" + std::string(text) + "' is not a number of " + unit);
  }
  return number;
}

std::chrono::nanoseconds checked_timeout(double seconds) {
  if (!(seconds > 0))
    refuse("the timeout must be more than 0 seconds, not " + number_text(seconds));
  constexpr double kForever = 1e9;  // 31 years, which the clock can still add.
  return std::chrono::ceil<std::chrono::nanoseconds>(
      std::chrono::duration<double>(std::min(seconds, kForever)));
}

void apply(const CommOptions& options, Settings& settings) {
  if (options.timeout) {
    settings.timeout = checked_timeout(options.timeout->count());
  } else {
    with_variable("MPX_TIMEOUT", [&](auto value) {
      settings.timeout = checked_timeout(parse_number<double>(value, "seconds"));
    });
  }
  if (options.algorithm) {
    settings.algorithm = parse_algorithm(to_string(*options.algorithm));
  } else {
    with_variable("MPX_ALGORITHM",
                  [&](auto value) { settings.algorithm = parse_algorithm(value); });
  }
  if (options.check_arguments) {
    settings.check_arguments = *options.check_arguments;
  } else {
    with_variable("MPX_CHECK_ARGUMENTS", [&](auto value) {
      constexpr std::array<Names, 2> kSwitch = {{{"off", "0 false no"}, {"on", "1 true yes"}}};
      settings.check_arguments = parse_name(kSwitch, "value", value) == 1;
    });
  }
  if (options.ranks_per_host == kUnreadableOptions)
    refuse("its arguments are invalid, and its own error says how");
  if (options.ranks_per_host) {
    check_range("ranks_per_host", *options.ranks_per_host, 0, std::numeric_limits<int>::max());
    settings.ranks_per_host = *options.ranks_per_host;
  } else {
    with_variable("MPX_RANKS_PER_HOST", [&](auto value) {
      settings.ranks_per_host = parse_number<int>(value, "ranks");
      if (settings.ranks_per_host < 0) refuse("it must not be negative");
    });
  }
  settings.device = parse_device(to_string(options.device));
  with_variable("MPX_NCCL", [&](auto value) { settings.nccl = value; });
  with_variable("MPX_LOG", [&](auto value) {
    constexpr std::array<Names, 2> kLevels = {{{"off", "none 0"}, {"info", "1"}}};
    settings.log = parse_name(kLevels, "level", value) == 1;
  });
}

}  // namespace

Settings Settings::resolve(const CommOptions& options) {
  Settings settings;
  try {
    apply(options, settings);
  } catch (const Error& error) {
    settings.fault = error.what();
  }
  return settings;
}

void Settings::explain(const std::string& choice) const {
  if (log) std::fputs(("mpx: " + choice + "\n").c_str(), stderr);
}

}  // namespace mpx::detail
