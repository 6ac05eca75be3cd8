// A p-norm, from the parts that ranks hold.
#pragma once

#include <cmath>
#include <span>
#include <string_view>

#include "reduce/runtime/place.hpp"
#include "reduce/shared.hpp"

namespace mpx::detail {

// Each throws an Error if the value is not one that its option can have.
void check_norm_type(double norm_type);
void check_max_norm(double max_norm, std::string_view name);

// The norm is unit * sum^(1/p). The unit keeps a large or small p within fp64's range.
struct PartialNorm {
  double unit = 1;
  double sum = 0;
};

// Adds |x / unit|^power of all elements to `total`.
void queue_powers(Kernels& kernels, std::span<const ConstBuffer> buffers, double power,
                  const double* unit, double* total, Stream stream);

// Queues the one or two passes over checked buffers that a norm takes. Their totals start as 0.
void queue_norm(Kernels& kernels, std::span<const ConstBuffer> buffers, double norm_type,
                double* first, double* second, Stream stream);

// This rank's part of the norm, from the totals of queue_norm().
MPX_SHARED PartialNorm partial_norm(double norm_type, double first, double second) {
  if (norm_type == 1 || norm_type == 2) return {1, first};
  return {first, std::isinf(norm_type) || first == 0 || !std::isfinite(first) ? 1 : second};
}

// queue_norm() and then partial_norm(). It waits for a device once.
PartialNorm measure_norm(std::span<const ConstBuffer> buffers, double norm_type,
                         const Place& place);

// The norm of part(0) to part(count - 1), which are added in that order, in fp64.
template <class Part>
MPX_SHARED double combine_norms(std::size_t count, const Part& part, double norm_type) {
  double unit = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const double own = part(i).unit;
    if (std::isnan(own)) return own;
    unit = own > unit ? own : unit;
  }
  if (unit == 0 || std::isinf(unit) || std::isinf(norm_type)) return unit;
  double sum = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const PartialNorm own = part(i);
    sum += own.sum * real_power(own.unit / unit, norm_type);
  }
  return unit * (norm_type == 2 ? std::sqrt(sum) : real_power(sum, 1 / norm_type));
}

double combine_norms(std::span<const PartialNorm> parts, double norm_type);

// What clipping multiplies by, as in PyTorch. It is 1 for a norm that is not finite.
MPX_SHARED float clip_factor(float norm, double max_norm) {
  return std::isfinite(norm) ? static_cast<float>(std::fmin(1.0, max_norm / (norm + 1e-6))) : 1;
}

}  // namespace mpx::detail
