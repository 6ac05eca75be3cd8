#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "mpx/communicator.hpp"
#include "mpx/export.hpp"
#include "mpx/fp8_scaler.hpp"
#include "mpx/grad_norm.hpp"

namespace mpx {

namespace detail {
struct ScalerCore;
}

/// How the loss scale changes. Every mode detects overflow and skips the step.
enum class ScalerMode : std::uint8_t {
  dynamic = 0,
  static_scale = 1,  ///< Its name is `static`.
  off = 2,           ///< The scale is 1.
};

MPX_EXPORT std::string_view to_string(ScalerMode mode);
/// Parses a mode's name, or throws an Error that lists the valid ones.
MPX_EXPORT ScalerMode parse_scaler_mode(std::string_view name);

struct LossScalerOptions {
  ScalerMode mode = ScalerMode::dynamic;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  /// The scale grows after this many clean steps in a row.
  std::int64_t growth_interval = 2000;
  /// The floor and the ceiling of a dynamic scale.
  double min_scale = 1;
  double max_scale = 16777216;
  /// The number of overflows since the scale last grew at which it starts to back off.
  std::int64_t hysteresis = 1;
  /// This many skipped steps in a row are an error, with the code `diverged`. 0 is no limit.
  std::int64_t max_consecutive_skips = 0;
  Fp8Options fp8 = {};
};

struct ScalerStats {
  double scale = 1;
  std::int64_t steps = 0;
  std::int64_t overflows = 0;
  double overflow_rate = 0;
  double recent_overflow_rate = 0;  ///< Over the last 100 steps.
  std::int64_t consecutive_skips = 0;
  std::int64_t growths = 0;
  bool last_found_inf = false;
  /// The last step overflowed with the dynamic scale at its floor, so the scale is not the cause.
  bool at_floor = false;
  /// The mean gradient norm before clipping, over the steps that had one and were not skipped.
  double mean_grad_norm = 0;
  double largest_grad_norm = 0;
  double recent_mean_grad_norm = 0;  ///< Over the last 100 of them.
};

struct UnscaleOptions {
  Op op = Op::mean;  ///< The mean or the sum.
  DType accum = DType::fp32;
  Wire wire = Wire::exact;
  /// Reduce and check, but leave the loss scale in the gradients.
  bool keep_scaled = false;
  /// Set it if the inputs' memory was an output earlier in this step and now holds new gradients.
  /// Otherwise the call is refused, to prevent unscaling twice.
  bool refilled = false;
  /// The data-parallel ranks to reduce over, if the scaler spans more ranks than those, as with
  /// pipeline parallelism.
  std::optional<Communicator> comm = {};
  Stream stream = {};
  /// Error feedback for a lossy wire. The scaler sets its loss scale, and undoes the call if the
  /// step is skipped.
  ErrorFeedback* feedback = nullptr;
  /// Whether to run in the background, as in ReduceOptions. The first call that needs the step's
  /// flag waits, and throws the error if there was one. The step is then skipped.
  bool async = false;
};

/// A loss scale that is the same on all ranks, and the flag that makes them skip a step together.
/// With hysteresis 1, and between its bounds, it follows PyTorch's GradScaler step for step.
///
/// ShardedAdamW::step() does all that a step needs. With an optimizer of your own, call allreduce()
/// or unscale() on the gradients, all at once or bucket by bucket, then clip, then step().
///
/// Collective calls throw as a Communicator's do: every rank gets the error, and nothing changes.
/// One thread at a time may call it.
///
/// On a device, allreduce() only queues its work. unscale(), the norms, and the first call that
/// needs the step's flag each wait for the device once. No graph can capture them, since the scale
/// changes. After ShardedAdamW::queue_step(), whatever reads or changes the state waits for that
/// step, except scale_on() and options().
class MPX_EXPORT LossScaler {
 public:
  /// Creates a scaler over the ranks of `comm`. Collective. The ranks must agree on the options.
  explicit LossScaler(const Communicator& comm, const LossScalerOptions& options = {});
  LossScaler(LossScaler&& other) noexcept;
  LossScaler& operator=(LossScaler&& other) noexcept;
  ~LossScaler();

  /// Returns the factor to multiply the loss by. It changes only between steps.
  [[nodiscard]] float scale() const;
  /// Returns a pointer to the scale in this device's memory, valid for the scaler's lifetime. A
  /// queued step updates the value in stream order. A scaler supports only one GPU.
  [[nodiscard]] const float* scale_on(const Device& device) const;
  [[nodiscard]] float inverse_scale() const;
  [[nodiscard]] const LossScalerOptions& options() const;
  [[nodiscard]] ScalerStats stats() const;
  [[nodiscard]] Fp8Scaler& fp8();
  [[nodiscard]] const Fp8Scaler& fp8() const;

  /// Changes the mode, between steps. Collective. While the mode is off, the scaler keeps its scale
  /// for later.
  void set_mode(ScalerMode mode);
  /// Returns to the initial scale, and clears the statistics and the fp8 history. Collective.
  void reset();

  /// Reduces, unscales and checks gradients in one pass. Collective. Its found-inf flag is ORed
  /// into the step's. Unscaling into fp16 or fp8 would flush small gradients to zero, and is
  /// refused.
  Result allreduce(ConstBufferList gradients, BufferList outputs,
                   const UnscaleOptions& options = {});
  Result allreduce(BufferList gradients, const UnscaleOptions& options = {}) {
    return allreduce(gradients, gradients, options);
  }

  /// Unscales and checks gradients without reducing them. Collective. Each rank may pass different
  /// gradients. If the step has overflowed on any rank, nothing is written.
  Result unscale(ConstBufferList gradients, BufferList outputs, Stream stream = {});
  Result unscale(BufferList gradients, Stream stream = {}) {
    return unscale(gradients, gradients, stream);
  }

  /// Returns mpx::grad_norm() over the scaler's ranks. Collective. The norm enters the statistics,
  /// and one that is not finite skips the step.
  float grad_norm(ConstBufferList gradients, const NormOptions& options = {});
  /// Runs mpx::clip_grad_norm() over the scaler's ranks, and records the norm as grad_norm() does.
  /// Collective.
  float clip_grad_norm(BufferList gradients, double max_norm, const NormOptions& options = {});

  /// Records the result of this rank's own overflow check in the step's flag.
  void record(bool found_inf);
  /// Returns whether any rank has found inf or NaN so far in this step. Collective.
  [[nodiscard]] bool found_inf();

  /// Ends the step, adjusts the scale and updates fp8(). Collective. Returns true if nothing
  /// overflowed. It is an error if no rank has checked anything since the last update.
  bool update();
  /// Ends the step as update() does, but reuses the flag that the ranks last agreed on, which saves
  /// a collective. If any rank has used record(), allreduce() or fp8() since then, all must call
  /// update() instead.
  bool update_as_agreed();
  /// Runs `apply` unless the step overflowed, and then calls update(). Collective. Returns whether
  /// `apply` ran.
  bool step(const std::function<void()>& apply);

  /// Returns the state and the options as a JSON object, which includes GradScaler's keys.
  [[nodiscard]] std::string save_state() const;
  /// Restores a state from save_state() or from PyTorch's GradScaler. Collective. GradScaler's five
  /// keys leave the other options unchanged. The ranks must load the same state.
  void load_state(std::string_view json);

 private:
  friend struct detail::ScalerAccess;
  std::unique_ptr<detail::ScalerCore> core_;
};

}  // namespace mpx
