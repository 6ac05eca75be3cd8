#include "reduce/names.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "mpx/error.hpp"

namespace mpx::detail {
namespace {

// The Levenshtein distance.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string near_names(std::string_view name, std::span<const std::string_view> known) {
  constexpr std::size_t kShown = 3;
  constexpr std::size_t kCompared = 128;  // Bytes at the end of a name.
  const auto tail = [&](std::string_view text) {
    return text.substr(text.size() - std::min(text.size(), kCompared));
  };
  std::vector<std::pair<std::size_t, std::string_view>> near;
  for (const std::string_view other : known) {
    // A wrapper's prefix, such as `module.`, is the likeliest difference of all.
    const bool wrapped = other.ends_with(name) || name.ends_with(other);
    const std::size_t distance = edit_distance(tail(name), tail(other));
    if (wrapped || 2 * distance <= std::max(tail(name).size(), tail(other).size()))
      near.emplace_back(wrapped ? distance : kCompared + distance, other);
  }
  std::ranges::sort(near);
  near.resize(std::min(near.size(), kShown));
  std::string text;
  for (const auto& [distance, other] : near)
    text.append(text.empty() ? "; near names: '" : ", '").append(other).append("'");
  return text;
}

std::string fold_name(std::string_view name) {
  std::string folded;
  for (const char c : name) {
    // Not std::tolower, which follows the locale.
    if (c != '-' && c != '_') folded += c >= 'A' && c <= 'Z' ? static_cast<char>(c + 32) : c;
  }
  return folded;
}

std::size_t find_name(NameTable table, std::string_view name) {
  const std::string wanted = fold_name(name);
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (fold_name(table[i].canonical) == wanted) return i;
    for (std::string_view rest = table[i].aliases; !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find(' '));
      if (fold_name(word) == wanted) return i;
      rest.remove_prefix(std::min(rest.size(), word.size() + 1));
    }
  }
  return table.size();
}

std::size_t parse_name(NameTable table, std::string_view kind, std::string_view name) {
  const std::size_t index = find_name(table, name);
  if (index < table.size()) return index;
  std::string message = "unknown " + std::string(kind) + " '" + std::string(name) + "'; use one of";
  for (std::size_t i = 0; i < table.size(); ++i) {
    message += i == 0 ? ": " : ", ";
    message += table[i].canonical;
  }
  throw Error(ErrorCode::invalid_argument, message);
}

std::string_view canonical_name(NameTable table, std::string_view kind, std::size_t index) {
  if (index >= table.size()) {
    throw Error(ErrorCode::invalid_argument,
                std::to_string(index) + " is not a valid " + std::string(kind));
  }
  return table[index].canonical;
}

}  // namespace mpx::detail
