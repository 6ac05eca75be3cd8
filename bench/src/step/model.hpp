#pragma once

#include <array>
#include <optional>
#include <vector>

#include "data/array.hpp"
#include "job/job.hpp"
#include "job/memory.hpp"
#include "job/settings.hpp"
#include "mpx/mpx.hpp"
#include "step/unsharded.hpp"

namespace mpx::bench {

// One model, trained twice from the same start on the same gradients: by mpx and by the baseline.
// Every call but the getters is collective.
class Model {
 public:
  Model(Job& job, const Communicator& comm, const Shapes& model, const StepSettings& settings);

  // `bucketed` is the baseline with its allreduce cut into pieces: those that stay in cache, or on
  // a GPU those of PyTorch's DDP.
  enum Contender : std::uint8_t { own, baseline, bucketed, copy };
  static constexpr std::array kNames = {"mpx", "baseline", "bucketed", "memcpy"};

  // This rank's seconds for one sample.
  double sample(Contender contender);

  struct RoundTrip {
    double save = 0;
    double load = 0;
  };
  // Saves to a new folder in `directory`, loads from it, and removes it.
  RoundTrip time_checkpoint(const std::string& directory);

  // The L2 distance between the two sets of weights, over how far the baseline's have moved.
  // Infinite if the ranks' weights differ or a step was skipped. mpx first catches up on steps.
  [[nodiscard]] double distance();

  // Of each sample so far.
  [[nodiscard]] const std::vector<StepTimes>& phases(Contender contender) const {
    return phases_[contender];
  }
  [[nodiscard]] AdamWMemory memory() const { return adam_->memory(); }
  [[nodiscard]] AdamWMemory baseline_memory() const { return baseline_->memory(); }
  [[nodiscard]] const MemoryMeter& meter() const { return meter_; }

 private:
  void refill();

  const Job& job_;
  Array fresh_gradients_;
  Array gradients_;
  Array weights_;
  Array baseline_weights_;
  MemoryMeter meter_;
  std::optional<LossScaler> scaler_;
  std::optional<ShardedAdamW> adam_;
  std::optional<UnshardedAdamW> baseline_;
  std::array<std::vector<StepTimes>, kNames.size()> phases_;
  bool skipped_ = false;
};

}  // namespace mpx::bench
