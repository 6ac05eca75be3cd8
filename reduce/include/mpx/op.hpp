#pragma once

#include <cstdint>
#include <string_view>

#include "mpx/export.hpp"

namespace mpx {

/// How elements are combined. `max` and `min` propagate NaN and order -0 below +0.
enum class Op : std::uint8_t { sum = 0, mean = 1, max = 2, min = 3 };

MPX_EXPORT std::string_view to_string(Op op);

/// Also reads `avg` as the mean. Throws an Error that lists the names.
MPX_EXPORT Op parse_op(std::string_view name);

}  // namespace mpx
