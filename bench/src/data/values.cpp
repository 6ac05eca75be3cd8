#include "data/values.hpp"

#include <cctype>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include "mpx/error.hpp"

namespace mpx::bench {
namespace {

// In lower case, without `-` and `_`.
std::string folded(std::string_view text) {
  std::string result;
  for (const unsigned char c : text) {
    if (c != '-' && c != '_') result += static_cast<char>(std::tolower(c));
  }
  return result;
}

struct Quantity {
  double number = NAN;  // NaN unless the text starts with a finite number that is not negative.
  std::string unit;
};

Quantity split(const std::string& text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !std::isfinite(number) || std::signbit(number)) return {};
  std::string unit = rest;
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return {number, unit};
}

}  // namespace

bool is_word(const std::string& text, const std::string& word) {
  return folded(text) == folded(word);
}

std::size_t parse_size(const std::string& text) {
  auto [bytes, unit] = split(text);
  const std::size_t power =
      unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (power != std::string::npos) {
    bytes = std::ldexp(bytes, 10 * static_cast<int>(power + 1));
    unit.erase(0, unit.substr(1) == "ib" ? 2 : 1);
  }
  if (!(bytes < 0x1p52) || !(unit.empty() || unit == "b")) {
    throw std::invalid_argument("'" + text + "' is not a size, such as 8, 64K, 1.5M or 1GiB");
  }
  return static_cast<std::size_t>(bytes);
}

std::uint64_t parse_whole(const std::string& text, std::uint64_t least, std::uint64_t most) {
  std::uint64_t value = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && *rest == '\0' && value >= least && value <= most) return value;
  if (least == most) {
    throw std::invalid_argument("only " + std::to_string(least) + " is supported, not '" + text +
                                "'");
  }
  throw std::invalid_argument("'" + text + "' is not a whole number from " + std::to_string(least) +
                              " to " + std::to_string(most));
}

double parse_above(const std::string& text, int floor) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value > floor &&
      std::isfinite(value))
    return value;
  throw std::invalid_argument("'" + text + "' is not a number above " + std::to_string(floor));
}

double parse_seconds(const std::string& text) {
  const auto [number, unit] = split(text);
  const double scale = unit.empty() || unit == "s" ? 1 : unit == "m" ? 60 : unit == "h" ? 3600 : 0;
  if (!(number * scale > 0)) {
    throw std::invalid_argument("'" + text + "' is not a time above 0, such as 30, 30s, 10m or 2h");
  }
  return number * scale;
}

oracle::Collective parse_collective(const std::string& text) {
  std::string known;
  for (const oracle::Collective collective : oracle::all_collectives()) {
    const std::string name(to_string(collective));
    if (is_word(text, name)) return collective;
    known += (known.empty() ? "" : ", ") + name;
  }
  throw std::invalid_argument("unknown collective '" + text + "'; use one of: " + known);
}

DType parse_accumulator(const std::string& text, DType input) {
  if (is_word(text, "native")) return input;
  if (is_word(text, "fp8") && is_float(input) && size_of(input) == 1) return input;
  try {
    return parse_dtype(text);
  } catch (const Error& error) {
    throw std::invalid_argument(error.what() + std::string(", native, fp8"));
  }
}

}  // namespace mpx::bench
