#include "step/clock.hpp"

#include "reduce/runtime/place.hpp"

namespace mpx::detail {

void StepClock::restart() {
  on_host_ = {};
  used_ = 0;
}

StepClock::Lap& StepClock::next_lap(Phase phase) {
  if (used_ == laps_.size()) {
    Lap lap{phase, device_kernels_on(device_.index).make_timestamp(), nullptr};
    lap.end = device_kernels_on(device_.index).make_timestamp();
    laps_.push_back(std::move(lap));
  }
  laps_[used_].phase = phase;
  return laps_[used_];
}

StepTimes StepClock::times() const {
  StepTimes all = on_host_;
  for (std::size_t i = 0; i < used_; ++i)
    all.*laps_[i].phase += laps_[i].end->since(*laps_[i].start);
  return all;
}

}  // namespace mpx::detail
