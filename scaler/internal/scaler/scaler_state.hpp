// A LossScaler's state between steps, and the rules by which it changes. Nothing here communicates.
// The caller holds a StandardFloatMode, or is a kernel.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "mpx/loss_scaler.hpp"
#include "reduce/shared.hpp"

namespace mpx::detail {

class Fingerprint;

inline constexpr std::size_t kRecentSteps = 100;

// A ring buffer of the last kRecentSteps values.
template <class T>
class Recent {
 public:
  using value_type = T;  // NOLINT(readability-identifier-naming): as in any container.

  MPX_SHARED void push_back(T value) { values_[pushed_++ % kRecentSteps] = value; }
  [[nodiscard]] std::size_t size() const { return pushed_ < kRecentSteps ? pushed_ : kRecentSteps; }
  [[nodiscard]] std::vector<T> oldest_first() const {
    std::vector<T> list(size());
    for (std::size_t i = 0; i < list.size(); ++i) list[i] = (*this)[i];
    return list;
  }
  T operator[](std::size_t i) const { return values_[(pushed_ - size() + i) % kRecentSteps]; }

 private:
  std::array<T, kRecentSteps> values_ = {};
  std::uint64_t pushed_ = 0;
};

// Each throws an Error unless all is valid.
void check_scale(std::string_view name, double scale);
void check_options(const LossScalerOptions& options);

struct ScalerState {
  // The initial state for these options.
  static ScalerState start(const LossScalerOptions& options);

  [[nodiscard]] MPX_SHARED float current_scale() const {
    return options.mode == ScalerMode::off ? 1 : scale;
  }
  [[nodiscard]] MPX_SHARED bool has_diverged() const {
    return options.max_consecutive_skips > 0 && consecutive_skips >= options.max_consecutive_skips;
  }
  [[nodiscard]] ScalerStats stats() const;
  void describe(Fingerprint& fingerprint) const;

  // `grad_norm` is negative if the step had none.
  MPX_SHARED void end_step(bool found_inf, float grad_norm);

  LossScalerOptions options = {};
  float scale = 1;               // Kept while the mode is off.
  float published = 1;           // current_scale(), where the trainer reads it. It is not saved.
  std::int64_t clean_steps = 0;  // Since the last growth or overflow.
  std::int64_t overflows_since_growth = 0;

  std::int64_t steps = 0;
  std::int64_t overflows = 0;
  std::int64_t consecutive_skips = 0;
  std::int64_t growths = 0;
  bool at_floor = false;
  Recent<bool> recent_flags = {};
  std::int64_t norms = 0;
  double sum_of_norms = 0;
  double largest_norm = 0;
  Recent<double> recent_norms = {};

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

// A scale that was loaded from outside its bounds moves only towards them.
MPX_SHARED void ScalerState::end_step(bool found_inf, float grad_norm) {
  const bool dynamic = options.mode == ScalerMode::dynamic;
  const auto floor = static_cast<float>(options.min_scale);
  ++steps;
  recent_flags.push_back(found_inf);
  at_floor = found_inf && dynamic && scale <= floor;
  if (found_inf) {
    ++overflows;
    ++consecutive_skips;
    if (!dynamic) return;
    clean_steps = 0;
    if (++overflows_since_growth >= options.hysteresis && !at_floor) {
      scale = std::fmax(floor, static_cast<float>(scale * options.backoff_factor));
    }
    return;
  }

  consecutive_skips = 0;
  if (grad_norm >= 0) {
    ++norms;
    sum_of_norms += grad_norm;
    largest_norm = std::fmax(largest_norm, double{grad_norm});
    recent_norms.push_back(grad_norm);
  }
  if (!dynamic || ++clean_steps < options.growth_interval) return;
  clean_steps = 0;
  overflows_since_growth = 0;
  const auto grown = static_cast<float>(
      std::fmin(scale * options.growth_factor, std::fmin(options.max_scale, 0x1p127)));
  if (grown <= scale) return;
  scale = grown;
  ++growths;
}

}  // namespace mpx::detail
