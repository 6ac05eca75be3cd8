// Numbers in error messages, and the checks of their ranges.
#include <array>
#include <charconv>

#include "reduce/arguments.hpp"

namespace mpx::detail {

std::string number_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

void check_value(bool holds, std::string_view name, double value, std::string_view rule) {
  if (!holds)
    reject(std::string(name) + " is " + number_text(value) + ", but must be " + std::string(rule));
}

void check_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return;
  reject(std::string(name) + " is " + std::to_string(value) + ", but must be from " +
         std::to_string(least) + " to " +
         (most == kLargestCounter ? "2^53" : std::to_string(most)));
}

}  // namespace mpx::detail
