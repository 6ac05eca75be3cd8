#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "mpx/adamw.hpp"
#include "reduce/device_kernels.hpp"

namespace mpx::detail {

// Adds up where a step's time goes.
class StepClock {
 public:
  using Phase = std::chrono::duration<double> StepTimes::*;

  explicit StepClock(const Device& device) : device_(device) {}

  void restart();

  // Runs `work`, and adds the host's time for it to `phase`.
  template <class Work>
  void time(Phase phase, const Work& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    on_host_.*phase += std::chrono::steady_clock::now() - start;
  }

  // The same for work on a stream, which a device times itself.
  template <class Work>
  void time(Phase phase, Stream stream, const Work& work) {
    if (device_.memory() == Memory::host) return time(phase, work);
    Lap& lap = next_lap(phase);
    lap.start->take(stream);
    work();
    lap.end->take(stream);
    ++used_;
  }

  // Waits for the device.
  [[nodiscard]] StepTimes times() const;

 private:
  struct Lap {
    Phase phase;
    std::unique_ptr<Timestamp> start;
    std::unique_ptr<Timestamp> end;
  };
  Lap& next_lap(Phase phase);

  Device device_;
  StepTimes on_host_;
  std::vector<Lap> laps_;
  std::size_t used_ = 0;
};

}  // namespace mpx::detail
