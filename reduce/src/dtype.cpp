#include "mpx/dtype.hpp"

#include <array>
#include <string>

#include "reduce/arguments.hpp"
#include "reduce/formats.hpp"
#include "reduce/names.hpp"

namespace mpx {
namespace {

using detail::kDTypes;
using detail::kFormats;

constexpr auto kAll = [] {
  std::array<DType, kDTypes> all{};
  for (std::size_t i = 0; i < kDTypes; ++i) all[i] = static_cast<DType>(i);
  return all;
}();

constexpr auto kDTypeNames = [] {
  std::array<detail::Names, kDTypes> names{};
  for (std::size_t i = 0; i < kDTypes; ++i) names[i] = kFormats[i].names;
  return names;
}();

}  // namespace

std::span<const DType> all_dtypes() { return kAll; }

std::size_t size_of(DType dtype) {
  detail::check_dtype(dtype);
  return detail::width(dtype);
}

bool is_float(DType dtype) {
  detail::check_dtype(dtype);
  return !detail::is_integer(dtype);
}

std::string_view to_string(DType dtype) {
  return detail::canonical_name(kDTypeNames, "dtype", detail::index_of(dtype));
}

DType parse_dtype(std::string_view name) {
  // Each 8-bit float also goes by its name after one of these prefixes.
  const std::string folded = detail::fold_name(name);
  for (const std::string_view prefix : {"float8", "fp8", "f8"}) {
    if (!folded.starts_with(prefix)) continue;
    const std::size_t index = detail::find_name(kDTypeNames, folded.substr(prefix.size()));
    if (index < kDTypes && is_float(kAll[index]) && size_of(kAll[index]) == 1) return kAll[index];
  }
  return kAll[detail::parse_name(kDTypeNames, "dtype", name)];
}

}  // namespace mpx
