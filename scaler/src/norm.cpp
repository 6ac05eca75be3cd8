#include "scaler/norm.hpp"

#include "reduce/arguments.hpp"

namespace mpx::detail {

void check_norm_type(double norm_type) {
  check_value(norm_type > 0, "norm_type", norm_type, "above 0, or infinity");
}

void check_max_norm(double max_norm, std::string_view name) {
  check_value(max_norm > 0, name, max_norm, "above 0");
}

void queue_powers(Kernels& kernels, std::span<const ConstBuffer> buffers, double power,
                  const double* unit, double* total, Stream stream) {
  for (const ConstBuffer& buffer : buffers)
    kernels.measure({source_of(buffer), buffer.count, power, unit, total}, stream);
}

void queue_norm(Kernels& kernels, std::span<const ConstBuffer> buffers, double norm_type,
                double* first, double* second, Stream stream) {
  const bool plain = norm_type == 1 || norm_type == 2;
  queue_powers(kernels, buffers, plain ? norm_type : INFINITY, nullptr, first, stream);
  if (!plain && !std::isinf(norm_type))
    queue_powers(kernels, buffers, norm_type, first, second, stream);
}

PartialNorm measure_norm(std::span<const ConstBuffer> buffers, double norm_type,
                         const Place& place) {
  LocalCall first(place);
  LocalCall second(place);
  queue_norm(first.kernels(), buffers, norm_type, &first.status()->sum_of_squares,
             &second.status()->sum_of_squares, place.stream());
  const double later = second.read().sum_of_squares;
  return partial_norm(norm_type, first.read().sum_of_squares, later);
}

double combine_norms(std::span<const PartialNorm> parts, double norm_type) {
  return combine_norms(
      parts.size(), [&](std::size_t i) { return parts[i]; }, norm_type);
}

}  // namespace mpx::detail
