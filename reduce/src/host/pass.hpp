// The one operation that every host sum and conversion is composed of.
#pragma once

#include <array>
#include <cstddef>

#include "mpx/dtype.hpp"
#include "mpx/op.hpp"

namespace mpx::detail {

struct Operand {
  const std::byte* data = nullptr;
  DType dtype = DType::fp32;
  float weight = 1;
};

// Writes ((a * a.weight) op (b * b.weight)) * factor, rounded to `out`, to both sinks. Each
// operation is one fp32 operation. `b` and the second sink may be absent.
struct Pass {
  Operand a;
  Operand b;
  Op op = Op::sum;  // A mean is a sum.
  float factor = 1;
  DType out = DType::fp32;
  std::array<std::byte*, 2> sinks = {};
};

// Returns whether an operand was inf or NaN or an operation overflowed. The caller holds a
// StandardFloatMode.
bool run_pass(const Pass& pass, std::size_t count);

// Rounds fp32 values to a float type where they are, and gives the flag as a Pass does. They
// have room up to a multiple of 64.
bool round_values(float* values, std::size_t count, DType dtype);

// memcpy that does not read the destination's lines before it overwrites them. Its stores are not
// ordered with later ones until hwy::FlushStream(), which is too slow to call for each tile.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);

// Whether any of the elements is inf or NaN.
bool has_non_finite(const std::byte* data, DType dtype, std::size_t count);

}  // namespace mpx::detail
