// The inside of a LossScaler, for the optimizer and its checkpoints.
#pragma once

#include "mpx/loss_scaler.hpp"
#include "reduce/json.hpp"
#include "reduce/json_writer.hpp"
#include "reduce/runtime/mirrored.hpp"
#include "scaler/fp8_state.hpp"
#include "scaler/open_step.hpp"
#include "scaler/scaler_state.hpp"

namespace mpx::detail {

// Everything that is saved.
struct ScalerSnapshot {
  ScalerState state;
  Fp8State fp8;

  void describe(Fingerprint& fingerprint) const {
    state.describe(fingerprint);
    fp8.describe(fingerprint);
  }
};

struct ScalerCore {
  // Collective.
  ScalerCore(const Communicator& ranks, const LossScalerOptions& options);

  Communicator comm;
  Mirrored<ScalerState> mirror;  // One element, with a copy on the GPU for queued steps.
  Fp8Scaler fp8;
  OpenStep step = {};
  std::int64_t updates = 0;  // The number of updates made or queued.

  // These two wait for the steps that a device decides.
  [[nodiscard]] const ScalerState& state() const { return mirror.read()[0]; }
  template <class Change>
  void change_state(const Change& change) {
    mirror.edit([&](std::span<ScalerState> one) {
      change(one[0]);
      one[0].published = one[0].current_scale();
    });
  }
  [[nodiscard]] const LossScalerOptions& options() const { return mirror.last_known()[0].options; }

  // An update need not be collective, so each agreement checks that the ranks are in step.
  void describe_progress(Fingerprint& fingerprint) const {
    fingerprint.add("the number of the scaler's updates", updates);
    fingerprint.add("the number of checks since its last update", step.agreements);
  }
  // This rank's findings. It waits for the step's calls.
  Findings findings();
  [[nodiscard]] ScalerSnapshot snapshot() const;
  // It allocates nothing.
  void restore(ScalerSnapshot&& snapshot);
};

struct ScalerAccess {
  static ScalerCore& core(const LossScaler& scaler) { return *scaler.core_; }
  static Fp8State& state(const Fp8Scaler& scaler) { return *scaler.state_; }
};

void write_scaler(JsonWriter& json, const ScalerSnapshot& snapshot);

// GradScaler's keys alone take the other options from `current`.
ScalerSnapshot read_scaler(const Field& stored, const LossScalerOptions& current);

}  // namespace mpx::detail
