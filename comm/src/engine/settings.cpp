#include "engine/settings.hpp"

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

// Files of variables leave spaces and carriage returns around a value, and sometimes its quotes.
std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kPadding = " \t\r\n\"'";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kPadding)));
  return text.substr(0, text.find_last_not_of(kPadding) + 1);
}

// Passes the value of a variable, unless it is unset or empty, to `use`.
template <class Use>
void with_variable(const char* name, const Use& use) {
  const char* const set = std::getenv(name);
  const std::string_view value = trimmed(set != nullptr ? set : "");
  if (value.empty()) return;
  try {
    use(value);
  } catch (const Error& error) {
    reject(std::string(name) + ": " + error.what());
  }
}

[[noreturn]] void reject_as(std::string_view text, const char* kind) {
  reject(std::string("'").append(text).append("' is not ").append(kind));
}

int parse_ranks(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size())
    reject_as(text, "a number of ranks");
  return number;
}

// "600", "1.5 min" or "1h30m".
double parse_seconds(std::string_view text) {
  constexpr std::array<Names, 5> kUnits = {{{"ms", "msec millisecond milliseconds"},
                                            {"s", "sec secs second seconds"},
                                            {"m", "min mins minute minutes"},
                                            {"h", "hr hrs hour hours"},
                                            {"d", "day days"}}};
  constexpr std::array<double, kUnits.size()> kSeconds = {1e-3, 1, 60, 3600, 86400};
  double seconds = 0;
  for (std::string_view rest = text; !rest.empty();) {
    double number = 0;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    if (error == std::errc() && rest == text && end == text.data() + text.size()) return number;
    rest.remove_prefix(end - rest.data());
    const std::string_view word = rest.substr(0, rest.find_first_of("0123456789"));
    const std::size_t unit = find_name(kUnits, trimmed(word));
    if (error != std::errc() || unit == kUnits.size() || word.find('-') != std::string_view::npos)
      reject_as(text, "a time such as 600, 30s, 10m or 2h");
    seconds += number * kSeconds[unit];
    rest.remove_prefix(word.size());
  }
  return seconds;
}

std::chrono::nanoseconds checked_timeout(double seconds) {
  if (!(seconds > 0))
    reject("the timeout must be more than 0 seconds, not " + number_text(seconds));
  constexpr double kForever = 1e9;  // 31 years, which the clock can still add.
  return std::chrono::ceil<std::chrono::nanoseconds>(
      std::chrono::duration<double>(std::min(seconds, kForever)));
}

void apply(const CommOptions& options, Settings& settings) {
  if (options.timeout) {
    settings.timeout = checked_timeout(options.timeout->count());
  } else {
    with_variable("MPX_TIMEOUT",
                  [&](auto value) { settings.timeout = checked_timeout(parse_seconds(value)); });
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
    reject("its arguments are invalid, and its own error says how");
  if (options.ranks_per_host) {
    check_range("ranks_per_host", *options.ranks_per_host, 0, std::numeric_limits<int>::max());
    settings.ranks_per_host = *options.ranks_per_host;
  } else {
    with_variable("MPX_RANKS_PER_HOST", [&](auto value) {
      settings.ranks_per_host = parse_ranks(value);
      if (settings.ranks_per_host < 0) reject("it must not be negative");
    });
  }
  settings.device = parse_device(to_string(options.device));
  with_variable("MPX_NCCL", [&](auto value) { settings.nccl = value; });
  with_variable("MPX_LOG", [&](auto value) {
    constexpr std::array<Names, 2> kLevels = {
        {{"off", "none 0 false no"}, {"info", "1 on true yes"}}};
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

std::chrono::nanoseconds timeout_of(const CommOptions& options) noexcept {
  try {
    return Settings::resolve(options).timeout;
  } catch (const std::bad_alloc&) {
    return Settings().timeout;
  }
}

void Settings::explain(const std::string& choice) const {
  if (log) std::fputs(("mpx: " + choice + "\n").c_str(), stderr);
}

}  // namespace mpx::detail
