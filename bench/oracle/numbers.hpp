// The formats, described a second time on purpose. Nothing here is shared with the kernels: values
// come from each format's definition, and rounding is a search among them.
#pragma once

#include <cstdint>

#include "mpx/dtype.hpp"

namespace mpx::oracle {

// An element's bits.
using Code = std::uint32_t;

struct Rounded {
  Code code = 0;
  bool flagged = false;  // The value was inf or NaN, or overflowed.
};

// Takes integer types too.
double value_of(DType dtype, Code code);

// The rest take float types.
Rounded round_to(DType dtype, float value);
float largest(DType dtype);
float smallest(DType dtype);
// Significant bits, at 1.
int precision(DType dtype);
// The widest gap between neighbouring values up to `limit`, in a type of at most 16 bits.
double widest_gap(DType dtype, double limit);

}  // namespace mpx::oracle
