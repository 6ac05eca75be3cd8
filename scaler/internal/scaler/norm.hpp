// A p-norm, from the parts that ranks hold.
#pragma once

#include <span>
#include <string_view>

#include "reduce/runtime/place.hpp"

namespace mpx::detail {

// Each throws an Error if the value is not one that its option can have.
void check_norm_type(double norm_type);
void check_max_norm(double max_norm, std::string_view name);

// The norm is unit * sum^(1/p). The unit keeps a large or small p within fp64's range.
struct PartialNorm {
  double unit = 1;
  double sum = 0;
};

// Adds |x / unit|^power of all elements to the sum of squares in the call's status.
void queue_powers(const LocalCall& call, std::span<const ConstBuffer> buffers, double power,
                  const double* unit, Stream stream);

// Of checked buffers on this rank. It waits for a device once.
PartialNorm measure_norm(std::span<const ConstBuffer> buffers, double norm_type,
                         const Place& place);

// In fp64. The parts are added in the order given.
double combine_norms(std::span<const PartialNorm> parts, double norm_type);

// What clipping multiplies by, as in PyTorch. It is 1 for a norm that is not finite.
float clip_factor(float norm, double max_norm);

}  // namespace mpx::detail
