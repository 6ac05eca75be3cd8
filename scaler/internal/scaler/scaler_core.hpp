// The inside of a LossScaler, for the optimizer and its checkpoints.
#pragma once

#include "mpx/loss_scaler.hpp"
#include "scaler/fp8_state.hpp"
#include "scaler/json.hpp"
#include "scaler/open_step.hpp"
#include "scaler/scaler_state.hpp"

namespace mpx::detail {

// Everything that is saved.
struct ScalerSnapshot {
  ScalerState state;
  Fp8State fp8;

  void describe(Terms& terms) const {
    state.describe(terms);
    fp8.describe(terms);
  }
};

struct ScalerCore {
  Communicator comm;
  ScalerState state;
  Fp8Scaler fp8;
  OpenStep step = {};

  [[nodiscard]] ScalerSnapshot snapshot() const;
  void restore(ScalerSnapshot snapshot);
};

struct ScalerAccess {
  static ScalerCore& core(const LossScaler& scaler) { return *scaler.core_; }
  static Fp8State& state(const Fp8Scaler& scaler) { return *scaler.state_; }
};

Json scaler_json(const ScalerSnapshot& snapshot);

// GradScaler's keys alone take the other options from `current`.
ScalerSnapshot read_scaler(const Field& stored, const LossScalerOptions& current);

}  // namespace mpx::detail
