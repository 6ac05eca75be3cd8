#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "mpx/adamw.hpp"
#include "reduce/device_kernels.hpp"
#include "reduce/runtime/place.hpp"
#include "reduce/runtime/profiler.hpp"

namespace mpx::detail {

// Adds up where a step's time goes, and shows its phases to profilers.
class StepClock {
 public:
  using Phase = std::chrono::duration<double> StepTimes::*;

  explicit StepClock(const Device& device) : device_(device) {}

  // Work that a graph captures is not timed.
  void restart(bool captured) {
    captured_ = captured;
    on_host_ = {};
    used_ = 0;
  }

  // Runs `work`, and adds the host's time for it to `phase`.
  template <class Work>
  void time(Phase phase, const Work& work) {
    const ProfiledRange range(name_of(phase));
    const auto start = std::chrono::steady_clock::now();
    work();
    on_host_.*phase += std::chrono::steady_clock::now() - start;
  }

  // The same for work on a stream, which a device times itself.
  template <class Work>
  void time(Phase phase, Stream stream, const Work& work) {
    if (device_.memory() == Memory::host) return time(phase, work);
    const ProfiledRange range(name_of(phase));
    if (captured_) return work();
    Lap& lap = next_lap(phase);
    lap.start->take(stream);
    work();
    lap.end->take(stream);
    ++used_;
  }

  // Waits for the device.
  [[nodiscard]] StepTimes times() const {
    StepTimes all = on_host_;
    for (std::size_t i = 0; i < used_; ++i)
      all.*laps_[i].phase += laps_[i].end->since(*laps_[i].start);
    return all;
  }

 private:
  static const char* name_of(Phase phase) {
    if (phase == &StepTimes::reduce) return "mpx::step::reduce";
    if (phase == &StepTimes::agree) return "mpx::step::agree";
    return phase == &StepTimes::update ? "mpx::step::update" : "mpx::step::gather";
  }

  struct Lap {
    Phase phase;
    std::unique_ptr<Timestamp> start;
    std::unique_ptr<Timestamp> end;
  };
  Lap& next_lap(Phase phase) {
    if (used_ == laps_.size()) {
      Lap lap{phase, device_kernels_on(device_.index).make_timestamp(), nullptr};
      lap.end = device_kernels_on(device_.index).make_timestamp();
      laps_.push_back(std::move(lap));
    }
    laps_[used_].phase = phase;
    return laps_[used_];
  }

  Device device_;
  bool captured_ = false;
  StepTimes on_host_;
  std::vector<Lap> laps_;
  std::size_t used_ = 0;
};

}  // namespace mpx::detail
