#include "scaler/norm.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "reduce/arguments.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

void check_norm_type(double norm_type) {
  check_value(norm_type > 0, "norm_type", norm_type, "above 0, or infinity");
}

void check_max_norm(double max_norm, std::string_view name) {
  check_value(max_norm > 0, name, max_norm, "above 0");
}

PartialNorm measure_norm(std::span<const ConstBuffer> buffers, double norm_type, Stream stream) {
  const auto total = [&](double power, double unit) {
    double result = 0;
    for (const ConstBuffer& buffer : buffers) {
      host_kernels().measure(
          {{buffer.data, buffer.dtype, buffer.multiplier}, buffer.count, power, unit, &result},
          stream);
    }
    return result;
  };
  if (norm_type == 1 || norm_type == 2) return {1, total(norm_type, 1)};
  const double amax = total(INFINITY, 1);
  if (std::isinf(norm_type) || amax == 0 || !std::isfinite(amax)) return {amax, 1};
  return {amax, total(norm_type, amax)};
}

double combine_norms(std::span<const PartialNorm> parts, double norm_type) {
  double unit = 0;
  for (const PartialNorm& part : parts) {
    if (std::isnan(part.unit)) return NAN;
    unit = std::max(unit, part.unit);
  }
  if (unit == 0 || std::isinf(unit) || std::isinf(norm_type)) return unit;
  double sum = 0;
  for (const PartialNorm& part : parts) sum += part.sum * std::pow(part.unit / unit, norm_type);
  return unit * (norm_type == 2 ? std::sqrt(sum) : std::pow(sum, 1 / norm_type));
}

float clip_factor(float norm, double max_norm) {
  if (!std::isfinite(norm)) return 1;
  return static_cast<float>(std::min(1.0, max_norm / (norm + 1e-6)));
}

}  // namespace mpx::detail
