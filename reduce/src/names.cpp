#include "reduce/names.hpp"

#include <algorithm>

#include "mpx/error.hpp"

namespace mpx::detail {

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
