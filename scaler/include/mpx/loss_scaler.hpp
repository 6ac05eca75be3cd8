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

/// Every mode detects overflow and skips the step.
enum class ScalerMode : std::uint8_t {
  dynamic = 0,
  static_scale = 1,  ///< Its name is `static`.
  off = 2,           ///< The scale is 1.
};

MPX_EXPORT std::string_view to_string(ScalerMode mode);
/// Throws an Error that lists the names.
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
  /// The scale backs off from this overflow on, counting since it last grew.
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
  /// Before clipping, over the steps that had a norm and were not skipped.
  double mean_grad_norm = 0;
  double largest_grad_norm = 0;
  double recent_mean_grad_norm = 0;  ///< Over the last 100 of them.
};

struct UnscaleOptions {
  Op op = Op::mean;  ///< Or the sum.
  DType accum = DType::fp32;
  Wire wire = Wire::exact;
  /// Reduce and check, but leave the loss scale in the gradients.
  bool keep_scaled = false;
  /// The inputs' memory was an output earlier in this step, and holds new gradients. Without this,
  /// that is refused as unscaling twice.
  bool refilled = false;
  /// The ranks to reduce over, if the scaler's communicator is wider than the data-parallel group.
  std::optional<Communicator> comm = {};
  Stream stream = {};
  /// For a lossy wire. The scaler tells it the loss scale, and undoes the call if the step is
  /// skipped.
  ErrorFeedback* feedback = nullptr;
  /// As in ReduceOptions. The first call that needs the step's flag waits, and throws the error if
  /// there was one. The step is then skipped.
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
  /// Collective. The ranks must agree on the options.
  explicit LossScaler(const Communicator& comm, const LossScalerOptions& options = {});
  LossScaler(LossScaler&& other) noexcept;
  LossScaler& operator=(LossScaler&& other) noexcept;
  ~LossScaler();

  /// What to multiply the loss by. It changes only between steps.
  [[nodiscard]] float scale() const;
  /// Where kernels on this device find scale(), for as long as the scaler lives. A queued step
  /// changes it in the order of its stream. One scaler serves one GPU.
  [[nodiscard]] const float* scale_on(const Device& device) const;
  [[nodiscard]] float inverse_scale() const;
  [[nodiscard]] const LossScalerOptions& options() const;
  [[nodiscard]] ScalerStats stats() const;
  [[nodiscard]] Fp8Scaler& fp8();
  [[nodiscard]] const Fp8Scaler& fp8() const;

  /// Collective, between steps. While it is off, the scaler keeps its scale for later.
  void set_mode(ScalerMode mode);
  /// Collective. Returns to the options' initial scale, with no statistics and no fp8 history.
  void reset();

  /// Collective. Reduces, unscales and checks in one pass. The flag is added to the step's.
  /// Unscaling into fp16 or fp8 would flush small gradients to zero, and is refused.
  Result allreduce(ConstBufferList gradients, BufferList outputs,
                   const UnscaleOptions& options = {});
  Result allreduce(BufferList gradients, const UnscaleOptions& options = {}) {
    return allreduce(gradients, gradients, options);
  }

  /// Collective. The same with no reduction, for gradients that each rank may have of its own. If
  /// the step has overflowed on any rank, nothing is written.
  Result unscale(ConstBufferList gradients, BufferList outputs, Stream stream = {});
  Result unscale(BufferList gradients, Stream stream = {}) {
    return unscale(gradients, gradients, stream);
  }

  /// Collective. As the functions of these names, over the scaler's ranks. The norm enters the
  /// statistics, and one that is not finite skips the step.
  float grad_norm(ConstBufferList gradients, const NormOptions& options = {});
  float clip_grad_norm(BufferList gradients, double max_norm, const NormOptions& options = {});

  /// Adds the result of this rank's own check to the step's flag.
  void record(bool found_inf);
  /// Collective. The step's flag so far, over all ranks.
  [[nodiscard]] bool found_inf();

  /// Collective. Ends the step: moves the scale, and updates fp8(). Returns whether the step was
  /// clean. It is an error if no rank has checked anything since the last update.
  bool update();
  /// The same, but it takes the flag that the ranks last agreed on, and so saves a collective. If
  /// any rank has used record(), allreduce() or fp8() since, all must call update() instead.
  bool update_as_agreed();
  /// Collective. Runs `apply` unless the step overflowed, then update(). Returns whether it ran.
  bool step(const std::function<void()>& apply);

  /// The whole state and the options, as a JSON object that has GradScaler's keys too.
  [[nodiscard]] std::string save_state() const;
  /// Collective. Takes what save_state() gave, or GradScaler's five keys alone, which leave the
  /// other options as they are. The ranks must load the same state.
  void load_state(std::string_view json);

 private:
  friend struct detail::ScalerAccess;
  std::unique_ptr<detail::ScalerCore> core_;
};

}  // namespace mpx
