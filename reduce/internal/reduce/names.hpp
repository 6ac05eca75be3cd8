// Reading and writing the names of enumerators, and helping with a name that is not known.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace mpx::detail {

struct Names {
  std::string_view canonical;     // A whole literal, so that callers may pass it on as a C string.
  std::string_view aliases = {};  // With spaces between them.
};

// Entry i is for enumerator i.
using NameTable = std::span<const Names>;

// In lower case, without `-` and `_`.
std::string fold_name(std::string_view name);

// The entry that has `name` among its names, compared after folding, or table.size().
std::size_t find_name(NameTable table, std::string_view name);

// Likewise, but throws an Error that lists the known names. `kind` is such as "dtype".
std::size_t parse_name(NameTable table, std::string_view kind, std::string_view name);

// "; near names: 'a', 'b'", of the few among `known` that are most like `name`, or nothing.
std::string near_names(std::string_view name, std::span<const std::string_view> known);

// Throws an Error if `index` is no enumerator.
std::string_view canonical_name(NameTable table, std::string_view kind, std::size_t index);

}  // namespace mpx::detail
