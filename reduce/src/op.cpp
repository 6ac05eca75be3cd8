#include "mpx/op.hpp"

#include <array>

#include "reduce/names.hpp"

namespace mpx {
namespace {

constexpr std::array<detail::Names, 4> kOpNames = {
    {{"sum"}, {"mean", "avg average"}, {"max"}, {"min"}}};

}  // namespace

std::string_view to_string(Op op) {
  return detail::canonical_name(kOpNames, "op", static_cast<std::size_t>(op));
}

Op parse_op(std::string_view name) {
  return static_cast<Op>(detail::parse_name(kOpNames, "op", name));
}

}  // namespace mpx
