#include "scaler/scaler_state.hpp"

#include <array>
#include <cmath>

#include "comm/fingerprint.hpp"
#include "reduce/arguments.hpp"
#include "reduce/names.hpp"

namespace mpx {
namespace {

constexpr std::array<detail::Names, 3> kModes = {
    {{"dynamic"}, {"static", "static_scale"}, {"off", "none"}}};

template <class Count>
double mean(double sum, Count count) {
  return count == 0 ? 0 : sum / static_cast<double>(count);
}

template <class T>
double mean(const detail::Recent<T>& values) {
  double sum = 0;
  for (std::size_t i = 0; i < values.size(); ++i) sum += values[i];
  return mean(sum, values.size());
}

}  // namespace

std::string_view to_string(ScalerMode mode) {
  return detail::canonical_name(kModes, "scaler mode", static_cast<std::size_t>(mode));
}

ScalerMode parse_scaler_mode(std::string_view name) {
  return static_cast<ScalerMode>(detail::parse_name(kModes, "scaler mode", name));
}

namespace detail {

void check_scale(std::string_view name, double scale) {
  // So that it and its inverse are finite in fp32.
  check_value(scale >= 0x1p-127 && scale <= 0x1p127, name, scale, "from 2^-127 to 2^127");
}

void check_options(const LossScalerOptions& options) {
  to_string(options.mode);
  check_scale("init_scale", options.init_scale);
  check_scale("min_scale", options.min_scale);
  check_value(options.max_scale >= options.min_scale, "max_scale", options.max_scale,
              "at least min_scale");
  check_value(options.growth_factor > 1 && std::isfinite(options.growth_factor), "growth_factor",
              options.growth_factor, "finite and above 1");
  check_value(options.backoff_factor > 0 && options.backoff_factor < 1, "backoff_factor",
              options.backoff_factor, "between 0 and 1");
  check_range("growth_interval", options.growth_interval, 1, kLargestCounter);
  check_range("hysteresis", options.hysteresis, 1, kLargestCounter);
  check_range("max_consecutive_skips", options.max_consecutive_skips, 0, kLargestCounter);
}

ScalerState ScalerState::start(const LossScalerOptions& options) {
  return {.options = options, .scale = static_cast<float>(options.init_scale)};
}

ScalerStats ScalerState::stats() const {
  return {.scale = current_scale(),
          .steps = steps,
          .overflows = overflows,
          .overflow_rate = mean(static_cast<double>(overflows), steps),
          .recent_overflow_rate = mean(recent_flags),
          .consecutive_skips = consecutive_skips,
          .growths = growths,
          .last_found_inf = consecutive_skips > 0,
          .at_floor = at_floor,
          .mean_grad_norm = mean(sum_of_norms, norms),
          .largest_grad_norm = largest_norm,
          .recent_mean_grad_norm = mean(recent_norms)};
}

void ScalerState::describe(Fingerprint& fingerprint) const {
  fingerprint.add("mode", options.mode);
  for_each_field(*this, [&](const char* name, auto value) {
    fingerprint.add(name, static_cast<double>(value));
  });
  fingerprint.add("the recent overflow rate", mean(recent_flags));
  fingerprint.add("the recent mean gradient norm", mean(recent_norms));
}

}  // namespace detail
}  // namespace mpx
