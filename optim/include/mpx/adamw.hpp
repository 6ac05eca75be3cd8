#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "mpx/adamw_options.hpp"
#include "mpx/communicator.hpp"
#include "mpx/export.hpp"
#include "mpx/loss_scaler.hpp"

namespace mpx {

namespace detail {
class Step;
struct Optimizer;
struct OptimizerAccess;
}  // namespace detail

/// The overflow flag and the norm of a step's gradients. It is the same on all ranks.
class GradientCheck {
 public:
  GradientCheck(bool found_inf, float grad_norm, float stalled_fraction = 0)
      : found_inf_(found_inf), grad_norm_(grad_norm), stalled_fraction_(stalled_fraction) {}

  /// Whether the step must be skipped: a gradient was inf or NaN, something overflowed, or the norm
  /// after clipping is 2^63 or more, so that the second moment could overflow.
  [[nodiscard]] bool found_inf() const { return found_inf_; }
  /// The norm of the mean gradients, after unscaling and before clipping.
  [[nodiscard]] float grad_norm() const { return grad_norm_; }
  /// The fraction of weights that have a gradient but move too little, because their second moment
  /// is held at the smallest value of the state format. It is sampled in the 8th step and every
  /// 64th after it, except in queue_step() on a device. It is 0 with adaptive8, bf16 and fp32.
  [[nodiscard]] float stalled_fraction() const { return stalled_fraction_; }

 private:
  bool found_inf_;
  float grad_norm_;
  float stalled_fraction_;
};

/// The outcome of a whole step. It is the same on all ranks.
class StepResult : public GradientCheck {
 public:
  StepResult(const GradientCheck& check, bool at_floor)
      : GradientCheck(check), at_floor_(at_floor) {}

  /// A step that was not applied has changed nothing but the scaler.
  [[nodiscard]] bool applied() const { return !found_inf(); }
  /// Whether the step overflowed with a dynamic loss scale at its minimum, so that lowering the
  /// scale cannot help.
  [[nodiscard]] bool at_floor() const { return at_floor_; }

 private:
  bool at_floor_;
};

/// The options of ShardedAdamW::queue_step().
struct QueueOptions {
  Stream stream = {};
  /// An optional factor on every group's `lr`, so that a CUDA graph can follow a schedule. It must
  /// be in the same kind of memory as the parameters and have the same value on all ranks. It is
  /// read when the step runs.
  const float* lr_factor = nullptr;
};

/// A step that the device may not have run yet. If a CUDA graph captured the step, this refers to
/// the latest replay, and has no meaning before the first.
class MPX_EXPORT QueuedStep {
 public:
  /// Whether get() would return or throw at once.
  [[nodiscard]] bool ready() const;
  /// Waits for the step. Throws the errors that only the device could detect: a failed collective,
  /// `diverged`, or an `lr_factor` that is invalid or differs between ranks. A step with a bad
  /// `lr_factor` changes nothing.
  [[nodiscard]] StepResult get() const;

 private:
  friend class detail::Step;
  explicit QueuedStep(const StepResult& result) : result_(result) {}
  explicit QueuedStep(const Status& verdict) : verdict_(verdict) {}

  std::optional<StepResult> result_;
  Status verdict_;
};

/// A reduction started by ShardedAdamW::reduce_async(). It has no overflow flag of its own:
/// finish() returns the flag of the whole step.
class GradientTransfer {
 public:
  GradientTransfer() = default;

  /// Whether wait() would return or throw at once.
  [[nodiscard]] bool ready() const { return call_.ready(); }
  /// Returns once the gradients' memory can be reused. On a device, that holds in stream order.
  /// Throws an Error if the reduction failed.
  void wait() const { call_.wait(); }

 private:
  friend class ShardedAdamW;
  explicit GradientTransfer(Result call) : call_(std::move(call)) {}

  Result call_;
};

/// The bytes that an optimizer has allocated on one rank, excluding its communicator's scratch.
struct AdamWMemory {
  std::size_t moments = 0;      ///< Codes and scales.
  std::size_t master = 0;       ///< The fp32 copy of bf16 and fp16 weights, or its remainder.
  std::size_t gradients = 0;    ///< The reduced gradients, and accumulate()'s partial sums.
  std::size_t bookkeeping = 0;  ///< Tables that grow with the number of tensors.

  [[nodiscard]] std::size_t total() const { return moments + master + gradients + bookkeeping; }
};

/// The time of each phase of a step on this rank, including waits for other ranks. Work on a
/// device's streams is timed on the device.
struct StepTimes {
  std::chrono::duration<double> reduce{};  ///< The mean, unscaling, the flag and the 2-norm.
  std::chrono::duration<double> agree{};   ///< Any other norm, and agreeing on it and the flag.
  std::chrono::duration<double> update{};  ///< Clipping and AdamW.
  std::chrono::duration<double> gather{};  ///< The allgather of the weights.
};

/// One of the tensors of a parameter's state.
enum class StateKind : std::uint8_t {
  master = 0,  ///< The weights in fp32.
  first_moment = 1,
  second_moment = 2,
  max_second_moment = 3,  ///< With amsgrad.
};

/// torch.optim.AdamW for data-parallel ranks, each of which keeps and updates one shard of the
/// state. A step averages the ranks' gradients and leaves the same weights on all ranks. The same
/// mean gradients give bit-identical results on any number of ranks.
///
/// A parameter that has no gradient on any rank is skipped. If only some ranks have a gradient, the
/// others contribute zeros. Gradients are never written.
///
/// The caller may change weights between steps, in the same way on all ranks. Where a bf16 or fp16
/// weight no longer equals its rounded master, the master is reset to the weight. With
/// MasterFormat::remainder the old remainder is kept, and is less than half a bf16 ulp.
///
/// Parameters and gradients are all on the host or all on the communicator's device, and the state
/// is kept with them. On a device, a step's work is queued on the given streams. step() and
/// finish() wait for the device once. reduce() and queue_step() do not wait, and a CUDA graph can
/// capture them. Calls that take no stream synchronize the whole device.
///
/// Collective calls throw as a Communicator's do, and an error in any part of a step discards that
/// step. If the communicator is still usable after the error, no weight or state has changed. If it
/// fails while a step is being applied, weights and state may be partly updated. The optimizer then
/// refuses to step, save or return its state, so resume from a checkpoint.
///
/// A scaler's communicator may span more ranks than the optimizer's, as with pipeline parallelism.
/// The overflow flag and the norm then cover all of the scaler's ranks.
///
/// Only one thread at a time may call an optimizer.
class MPX_EXPORT ShardedAdamW {
 public:
  /// Collective. Every rank's weights become those of rank 0.
  ShardedAdamW(const Communicator& comm, std::vector<Parameter> parameters,
               const AdamWOptions& options = {});
  ShardedAdamW(ShardedAdamW&& other) noexcept;
  ShardedAdamW& operator=(ShardedAdamW&& other) noexcept;
  ~ShardedAdamW();

  /// Collective. Runs finish(), apply() and the scaler's update(), in three collectives. It takes
  /// two more when a rank's set of gradients, or their dtypes, has changed.
  StepResult step(LossScaler& scaler, Stream stream = {});
  StepResult step(Stream stream = {});
  /// Collective. A step that also agrees on whether to step, which saves the caller a collective of
  /// its own. If `ready` is true on all of this optimizer's ranks, it is step() without the
  /// scaler's update(). Otherwise it returns nullopt on those ranks, which must call it again: if
  /// the scaler spans other optimizers, their ranks are still waiting. `scaler` may be null.
  std::optional<GradientCheck> try_step(bool ready, LossScaler* scaler, Stream stream = {});

  /// Collective. Gives the same result as step(), but the device decides on skipping, clipping and
  /// the next loss scale, so the host does not wait. Multiply the loss by LossScaler::scale_on().
  /// The scaler must have no fp8 tensors, and must not have checked other gradients in this step.
  ///
  /// A CUDA graph keeps the options and the gradient addresses that it was captured with. Do not
  /// replay it after the optimizer or the scaler is destroyed, after set_error_feedback(), or after
  /// loading a checkpoint with a different `amsgrad`.
  QueuedStep queue_step(LossScaler& scaler, const QueueOptions& options = {});
  QueuedStep queue_step(const QueueOptions& options = {});
  /// Collective. queue_step() if all ranks are `ready`, as in try_step(). Unlike try_step(), it
  /// updates the scaler.
  std::optional<QueuedStep> try_queue_step(bool ready, LossScaler* scaler,
                                           const QueueOptions& options = {});

  /// Collective. Opens a step or continues it by reducing these parameters' gradients, whose memory
  /// can then be reused. All ranks must list the same indices in the same order, and each parameter
  /// at most once per step.
  void reduce(std::span<const std::size_t> parameters, const LossScaler& scaler,
              Stream stream = {});
  void reduce(std::span<const std::size_t> parameters, Stream stream = {});
  /// Like reduce(), but on the host it runs in the background, as an asynchronous collective does.
  /// The optimizer's other calls wait for it, except set_gradient() of another parameter. If it
  /// fails, so does the rest of the step, up to finish() or discard().
  GradientTransfer reduce_async(std::span<const std::size_t> parameters, const LossScaler& scaler,
                                Stream stream = {});
  GradientTransfer reduce_async(std::span<const std::size_t> parameters, Stream stream = {});
  /// Collective. Call it after each micro-batch's backward pass. It reduces the gradients that
  /// reduce() has not, and their memory can then be reused. The call that ends the step takes the
  /// scaler and averages over all micro-batches, without reading any gradient again.
  ///
  /// If micro-batch k runs on rank k mod n, the result is bit-identical for every n that is a power
  /// of two. That requires the exact wire, fp32 for `accum` and `grad_shard`, and a `norm_type` of
  /// 1, 2 or infinity. Accumulation cannot be combined with error feedback.
  void accumulate(Stream stream = {});
  /// Collective. Reduces the remaining gradients, and agrees on the overflow flag and the norm. The
  /// flag includes what the scaler has found so far in this step, and the scaler receives both
  /// results. Call its update() after the step.
  GradientCheck finish(LossScaler& scaler, Stream stream = {});
  GradientCheck finish(Stream stream = {});
  /// Collective. finish() if all ranks are `ready`, as in try_step().
  std::optional<GradientCheck> try_finish(bool ready, LossScaler* scaler, Stream stream = {});
  /// Collective, after finish(). Clips, updates and gathers the weights unless the step must be
  /// skipped, and closes the step. It reads the scaler's flag again, so several optimizers skip
  /// together if all of them finish before any applies. Returns whether the step was applied.
  bool apply(LossScaler& scaler, Stream stream = {});
  bool apply(Stream stream = {});
  /// Closes the open step, if any, without applying it. All ranks must do the same.
  void discard();

  [[nodiscard]] std::span<const Parameter> parameters() const;
  /// Throws an Error if there is no such parameter.
  [[nodiscard]] std::size_t index_of(std::string_view name) const;
  /// An empty buffer means that there is no gradient. The buffer is checked when it is next
  /// reduced.
  void set_gradient(std::size_t parameter, const ConstBuffer& gradient);
  /// How many steps have changed the parameter.
  [[nodiscard]] std::int64_t step_count(std::size_t parameter) const;

  [[nodiscard]] const AdamWOptions& options() const;
  /// Throws an Error on this rank if the options are invalid, or change `state`, `block_size`,
  /// `master`, `grad_shard` or any parameter's `amsgrad`. The next step compares them across ranks.
  void set_options(const AdamWOptions& options);
  /// set_options() for `lr` alone. Groups with an `lr` of their own keep it.
  void set_lr(double lr);

  /// Collective, and discards an open step. From now on, the error that a lossy wire adds to the
  /// gradients is kept in `feedback` and corrected in the next step. A skipped step leaves it
  /// unchanged. This call sizes `feedback`: 8 bytes per parameter element, divided among the ranks
  /// of a host. For a very large model it also repartitions the state, so that a rank briefly holds
  /// two shards.
  void set_error_feedback(const ErrorFeedback& feedback);

  /// Collective. Throws `mismatch` on all ranks unless their weights are bit-identical, and names
  /// the parameter and the rank that differs. Weights diverge only through corruption in memory or
  /// in transit, or an edit on some ranks only. save_checkpoint() makes this check first.
  void compare_weights(Stream stream = {}) const;

  /// Collective. Every rank's weights, and their masters, become rank 0's weights.
  void reload_weights();

  /// Collective. Every rank gets one whole tensor of a parameter's state, decoded to fp32. `output`
  /// must be in the same kind of memory as the parameters.
  void gather_state(std::size_t parameter, StateKind kind, const Buffer& output) const;

  /// The reverse of gather_state(), from fp32 values in host memory: this rank keeps its shard,
  /// rounded to nearest. Setting the master also sets the weights. It is not collective, and throws
  /// an Error on this rank if a moment is not finite, a second moment is negative or a weight would
  /// overflow. All ranks must set the same values, and the next step checks that they have. With
  /// adaptive8, set the second moment before the first.
  void set_state(std::size_t parameter, StateKind kind, const ConstBuffer& values);
  void set_step_count(std::size_t parameter, std::int64_t steps);

  [[nodiscard]] AdamWMemory memory() const;
  /// The times of the open step, or of the last step if none is open.
  [[nodiscard]] StepTimes times() const;

 private:
  friend struct detail::OptimizerAccess;
  std::unique_ptr<detail::Optimizer> optimizer_;
  std::unique_ptr<detail::Step> step_;
};

}  // namespace mpx
