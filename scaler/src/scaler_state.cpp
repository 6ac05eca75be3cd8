#include "scaler/scaler_state.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "reduce/arguments.hpp"
#include "reduce/names.hpp"

namespace mpx {
namespace {

constexpr std::array<detail::Names, 3> kModes = {
    {{"dynamic"}, {"static", "static_scale"}, {"off", "none"}}};

template <class T>
void remember(std::deque<T>& recent, T value) {
  if (recent.size() == detail::kRecentSteps) recent.pop_front();
  recent.push_back(value);
}

template <class Count>
double mean(double sum, Count count) {
  return count == 0 ? 0 : sum / static_cast<double>(count);
}

template <class T>
double mean(const std::deque<T>& values) {
  return mean(std::accumulate(values.begin(), values.end(), 0.0), values.size());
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

// A scale that was loaded from outside its bounds moves only towards them.
void ScalerState::end_step(bool found_inf, std::optional<float> grad_norm) {
  const bool dynamic = options.mode == ScalerMode::dynamic;
  const auto floor = static_cast<float>(options.min_scale);
  ++steps;
  remember(recent_flags, found_inf);
  at_floor = found_inf && dynamic && scale <= floor;
  if (found_inf) {
    ++overflows;
    ++consecutive_skips;
    if (!dynamic) return;
    clean_steps = 0;
    if (++overflows_since_growth >= options.hysteresis && !at_floor) {
      scale = std::max(floor, static_cast<float>(scale * options.backoff_factor));
    }
    return;
  }

  consecutive_skips = 0;
  if (grad_norm) {
    ++norms;
    sum_of_norms += *grad_norm;
    largest_norm = std::max<double>(largest_norm, *grad_norm);
    remember<double>(recent_norms, *grad_norm);
  }
  if (!dynamic || ++clean_steps < options.growth_interval) return;
  clean_steps = 0;
  overflows_since_growth = 0;
  const auto grown =
      static_cast<float>(std::min({scale * options.growth_factor, options.max_scale, 0x1p127}));
  if (grown <= scale) return;
  scale = grown;
  ++growths;
}

}  // namespace detail
}  // namespace mpx
