// All that a LossScaler keeps between steps, and the rules by which it changes. It knows no ranks.
// The caller holds a StandardFloatMode.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "comm/agreement.hpp"
#include "mpx/loss_scaler.hpp"

namespace mpx::detail {

inline constexpr std::size_t kRecentSteps = 100;

// Each throws an Error unless all is valid.
void check_scale(std::string_view name, double scale);
void check_options(const LossScalerOptions& options);

struct ScalerState {
  // The start that these options configure.
  static ScalerState start(const LossScalerOptions& options);

  [[nodiscard]] float current_scale() const { return options.mode == ScalerMode::off ? 1 : scale; }
  [[nodiscard]] ScalerStats stats() const;
  void describe(Fingerprint& fingerprint) const;

  void end_step(bool found_inf, std::optional<float> grad_norm);

  LossScalerOptions options = {};
  float scale = 1;               // Kept while the mode is off.
  std::int64_t clean_steps = 0;  // Since the last growth or overflow.
  std::int64_t overflows_since_growth = 0;

  std::int64_t steps = 0;
  std::int64_t overflows = 0;
  std::int64_t consecutive_skips = 0;
  std::int64_t growths = 0;
  bool at_floor = false;
  std::deque<bool> recent_flags = {};
  std::int64_t norms = 0;
  double sum_of_norms = 0;
  double largest_norm = 0;
  std::deque<double> recent_norms = {};

  // Calls visit(name, field) for each plain field. The names are those of the stored form.
  template <class State, class Visit>
  static void for_each_field(State& state, const Visit& visit) {
    visit("init_scale", state.options.init_scale);
    visit("growth_factor", state.options.growth_factor);
    visit("backoff_factor", state.options.backoff_factor);
    visit("growth_interval", state.options.growth_interval);
    visit("min_scale", state.options.min_scale);
    visit("max_scale", state.options.max_scale);
    visit("hysteresis", state.options.hysteresis);
    visit("max_consecutive_skips", state.options.max_consecutive_skips);
    visit("scale", state.scale);
    visit("_growth_tracker", state.clean_steps);
    visit("overflows_since_growth", state.overflows_since_growth);
    visit("steps", state.steps);
    visit("overflows", state.overflows);
    visit("consecutive_skips", state.consecutive_skips);
    visit("growths", state.growths);
    visit("at_floor", state.at_floor);
    visit("grad_norms", state.norms);
    visit("sum_of_grad_norms", state.sum_of_norms);
    visit("max_grad_norm", state.largest_norm);
  }
};

}  // namespace mpx::detail
