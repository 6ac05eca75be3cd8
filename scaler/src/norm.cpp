#include "scaler/norm.hpp"

#include <algorithm>
#include <cmath>

#include "reduce/arguments.hpp"

namespace mpx::detail {

void check_norm_type(double norm_type) {
  check_value(norm_type > 0, "norm_type", norm_type, "above 0, or infinity");
}

void check_max_norm(double max_norm, std::string_view name) {
  check_value(max_norm > 0, name, max_norm, "above 0");
}

void queue_powers(const LocalCall& call, std::span<const ConstBuffer> buffers, double power,
                  const double* unit, Stream stream) {
  double* const total = &call.status()->sum_of_squares;
  for (const ConstBuffer& buffer : buffers)
    call.kernels().measure({source_of(buffer), buffer.count, power, unit, total}, stream);
}

PartialNorm measure_norm(std::span<const ConstBuffer> buffers, double norm_type,
                         const Place& place) {
  const bool plain = norm_type == 1 || norm_type == 2;
  LocalCall first(place);
  queue_powers(first, buffers, plain ? norm_type : INFINITY, nullptr, place.stream());
  if (plain) return {1, first.read().sum_of_squares};
  if (std::isinf(norm_type)) return {first.read().sum_of_squares, 1};

  LocalCall second(place);
  queue_powers(second, buffers, norm_type, &first.status()->sum_of_squares, place.stream());
  const double sum = second.read().sum_of_squares;
  const double amax = first.read().sum_of_squares;
  return {amax, amax == 0 || !std::isfinite(amax) ? 1 : sum};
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
