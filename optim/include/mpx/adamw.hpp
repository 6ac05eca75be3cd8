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

/// What a step's gradients turned out to be. It is the same on all ranks.
class GradientCheck {
 public:
  GradientCheck(bool found_inf, float grad_norm, float stalled_share = 0)
      : found_inf_(found_inf), grad_norm_(grad_norm), stalled_share_(stalled_share) {}

  /// Whether the step must be skipped: a gradient was inf or NaN, something overflowed, or the
  /// norm after clipping is 2^63 or more, so that its squares would.
  [[nodiscard]] bool found_inf() const { return found_inf_; }
  /// Of the mean gradients, unscaled and before clipping.
  [[nodiscard]] float grad_norm() const { return grad_norm_; }
  /// The share of weights that have a gradient, but move too little because their second moment is
  /// at the state format's floor. It is sampled in the 8th step and every 64th after it, unless a
  /// device decides them. With adaptive8, bf16 and fp32 it is 0.
  [[nodiscard]] float stalled_share() const { return stalled_share_; }

 private:
  bool found_inf_;
  float grad_norm_;
  float stalled_share_;
};

class StepResult : public GradientCheck {
 public:
  StepResult(const GradientCheck& check, bool at_floor)
      : GradientCheck(check), at_floor_(at_floor) {}

  /// A step that was not applied has changed nothing but the scaler.
  [[nodiscard]] bool applied() const { return !found_inf(); }
  /// Whether it overflowed with a dynamic scale at its floor, so that backing off cannot help.
  [[nodiscard]] bool at_floor() const { return at_floor_; }

 private:
  bool at_floor_;
};

struct QueueOptions {
  Stream stream = {};
  /// If it is set, it multiplies each group's `lr`, so that a graph can follow a schedule. It lies
  /// in the parameters' memory, is read when the step runs, and is the same on all ranks.
  const float* lr_factor = nullptr;
};

/// A step that a device may not have reached yet. If a graph has captured it, it stands for the
/// latest replay, and has no meaning before the first.
class MPX_EXPORT QueuedStep {
 public:
  /// Whether get() would return or throw at once.
  [[nodiscard]] bool ready() const;
  /// Waits. It throws what step() would have, but only the device could know: a failure,
  /// `diverged`, or an `lr_factor` that is invalid or differs between ranks. That last changes
  /// nothing.
  [[nodiscard]] StepResult get() const;

 private:
  friend class detail::Step;
  explicit QueuedStep(const StepResult& result) : result_(result) {}
  explicit QueuedStep(const Status& verdict) : verdict_(verdict) {}

  std::optional<StepResult> result_;
  Status verdict_;
};

/// Gradients on their way to their owners. The flag is the whole step's, and finish() gives it.
class GradientTransfer {
 public:
  GradientTransfer() = default;

  /// Whether wait() would return or throw at once.
  [[nodiscard]] bool ready() const { return call_.ready(); }
  /// Returns once the gradients' memory is free for other use, which on a device is in the order of
  /// the stream. Throws an Error if they could not be reduced.
  void wait() const { call_.wait(); }

 private:
  friend class ShardedAdamW;
  explicit GradientTransfer(Result call) : call_(std::move(call)) {}

  Result call_;
};

/// The bytes that an optimizer has allocated on one rank. Its communicator's scratch is apart.
struct AdamWMemory {
  std::size_t moments = 0;      ///< Codes and scales.
  std::size_t master = 0;       ///< The fp32 copy of bf16 and fp16 weights, or its remainder.
  std::size_t gradients = 0;    ///< The reduced gradients, and accumulate()'s partial sums.
  std::size_t bookkeeping = 0;  ///< Tables that grow with the number of tensors.

  [[nodiscard]] std::size_t total() const { return moments + master + gradients + bookkeeping; }
};

/// Where a step's time went on this rank. Waiting for other ranks is included. On a device, the
/// work on streams is timed there.
struct StepTimes {
  std::chrono::duration<double> reduce{};  ///< The mean, unscaling, the flag and the 2-norm.
  std::chrono::duration<double> agree{};   ///< Any other norm, and agreeing on it and the flag.
  std::chrono::duration<double> update{};  ///< Clipping and AdamW.
  std::chrono::duration<double> gather{};
};

enum class StateKind : std::uint8_t {
  master = 0,  ///< The weights in fp32.
  first_moment = 1,
  second_moment = 2,
  max_second_moment = 3,  ///< With amsgrad.
};

/// torch.optim.AdamW for data-parallel ranks, each of which keeps and updates one shard of the
/// state. A step takes the mean of the ranks' gradients, and leaves the same weights on all of
/// them. The same mean gradients give the same bits on any number of ranks.
///
/// A parameter with no gradient on any rank is left alone. One with a gradient on some ranks counts
/// as zero on the others. Gradients are never written.
///
/// The trainer may change weights between steps, alike on all ranks. Where a bf16 or fp16 weight is
/// no longer its master's rounded value, the master is read from it again. A remainder stays, and
/// is under half a bf16 step.
///
/// Parameters and gradients are all on the host, or all on the communicator's device. There the
/// state is too, and a step's work is queued on the streams given. step() and finish() wait for
/// the device once. reduce() and queue_step() do not, and a graph can capture them. The calls that
/// take no stream wait for all of the device.
///
/// Collective calls throw as a Communicator's do, and one that is part of a step discards that
/// step. After an error that leaves the communicator usable, no weight or state has changed. If the
/// communicator fails while a step is being applied, they are partly those of the new step. The
/// optimizer then refuses to step, save or give out its state, so resume from a checkpoint.
///
/// Where a call takes a scaler, its communicator may be wider than the optimizer's, and the flag
/// and the norm are then agreed over all its ranks. One thread at a time may call it.
class MPX_EXPORT ShardedAdamW {
 public:
  /// Collective. Every rank's weights become those of rank 0.
  ShardedAdamW(const Communicator& comm, std::vector<Parameter> parameters,
               const AdamWOptions& options = {});
  ShardedAdamW(ShardedAdamW&& other) noexcept;
  ShardedAdamW& operator=(ShardedAdamW&& other) noexcept;
  ~ShardedAdamW();

  /// Collective. finish() and apply(), and then the scaler's update(), in three collectives. There
  /// are two more when the set of gradients that some rank has is new, or their dtypes are.
  StepResult step(LossScaler& scaler, Stream stream = {});
  StepResult step(Stream stream = {});
  /// Collective, for a trainer whose own checks would cost a collective. If all of this optimizer's
  /// ranks are `ready`, it is step() without the update() of the scaler, which may be null. If not,
  /// they get nothing and must call again, since the other ranks of a wider scaler wait for them.
  std::optional<GradientCheck> try_step(bool ready, LossScaler* scaler, Stream stream = {});

  /// Collective. step(), with the same bits, but a device decides on skipping, clipping and the
  /// next loss scale, and the host does not wait. The loss is multiplied by LossScaler::scale_on().
  /// The scaler must have no fp8 tensors, and no other gradients in this step.
  ///
  /// A graph keeps the options and the gradients' addresses that it was captured with, and must
  /// not be replayed after the optimizer or the scaler is gone, after set_error_feedback(), or
  /// after loading a checkpoint with another `amsgrad`.
  QueuedStep queue_step(LossScaler& scaler, const QueueOptions& options = {});
  QueuedStep queue_step(const QueueOptions& options = {});
  /// What try_step() is to step(), except that it does update the scaler.
  std::optional<QueuedStep> try_queue_step(bool ready, LossScaler* scaler,
                                           const QueueOptions& options = {});

  /// Collective. Opens a step or goes on with it: reduces these parameters' gradients, whose memory
  /// is then free for other use. All ranks list the same indices in the same order, each once a
  /// step.
  void reduce(std::span<const std::size_t> parameters, const LossScaler& scaler,
              Stream stream = {});
  void reduce(std::span<const std::size_t> parameters, Stream stream = {});
  /// The same, but on the host it goes on in the background, as an asynchronous collective does.
  /// The optimizer's other calls wait for it, except set_gradient() of another parameter. If it
  /// fails, so does the rest of the step, up to finish() or discard().
  GradientTransfer reduce_async(std::span<const std::size_t> parameters, const LossScaler& scaler,
                                Stream stream = {});
  GradientTransfer reduce_async(std::span<const std::size_t> parameters, Stream stream = {});
  /// Collective, after each micro-batch's backward pass. It reduces the gradients that reduce() has
  /// not, whose memory is then free, and the call that ends the step takes the mean of all
  /// micro-batches. That call has the scaler, and reads no gradient again.
  ///
  /// If micro-batch k runs on rank k mod n, and n is a power of two, every n gives the same bits.
  /// That needs the exact wire, the fp32 accumulator and shard, and a `norm_type` of 1, 2 or
  /// infinity. It takes no error feedback.
  void accumulate(Stream stream = {});
  /// Collective. Reduces the other parameters, and agrees on the flag and the norm. They go to the
  /// scaler too, whose own flag so far is included. Its update() must follow the step.
  GradientCheck finish(LossScaler& scaler, Stream stream = {});
  GradientCheck finish(Stream stream = {});
  /// What try_step() is to step().
  std::optional<GradientCheck> try_finish(bool ready, LossScaler* scaler, Stream stream = {});
  /// Collective, after finish(). Clips, updates and gathers, unless the step must be skipped, and
  /// closes the step. The scaler's flag is read again, so optimizers that all finish before any
  /// applies skip together. Returns whether it was applied.
  bool apply(LossScaler& scaler, Stream stream = {});
  bool apply(Stream stream = {});
  /// Closes the step, if one is open, with no change. All ranks must do the same.
  void discard();

  [[nodiscard]] std::span<const Parameter> parameters() const;
  /// Throws an Error if there is no such parameter.
  [[nodiscard]] std::size_t index_of(std::string_view name) const;
  /// An empty buffer marks it absent. It is checked when it is next reduced.
  void set_gradient(std::size_t parameter, const ConstBuffer& gradient);
  /// How many steps have changed the parameter.
  [[nodiscard]] std::int64_t step_count(std::size_t parameter) const;

  [[nodiscard]] const AdamWOptions& options() const;
  /// Throws an Error on this rank if they are invalid, or change `state`, `block_size`, `master`,
  /// `grad_shard` or any parameter's `amsgrad`. The next step compares them across the ranks.
  void set_options(const AdamWOptions& options);
  /// The same for `lr` alone. Groups with an `lr` of their own keep it.
  void set_lr(double lr);

  /// Collective, and discards an open step. From now on, what a lossy wire rounds away from the
  /// gradients is kept in `feedback` for the next step, and a step that is skipped leaves it as it
  /// was. It gets its size here: 8 bytes a parameter, shared among the ranks of a host.
  void set_error_feedback(const ErrorFeedback& feedback);

  /// Collective. Throws `mismatch` on all ranks unless their weights have the same bits, and names
  /// the parameter and the odd rank. Only a fault in memory or in transit, or a trainer's edit on
  /// some ranks, makes them differ. A save calls it first.
  void compare_weights(Stream stream = {}) const;

  /// Collective. Every rank's weights, and their masters, become rank 0's weights.
  void reload_weights();

  /// Collective. Every rank gets all of one parameter's state, decoded to fp32, in the memory
  /// that the parameters are in.
  void gather_state(std::size_t parameter, StateKind kind, const Buffer& output) const;

  /// The reverse, from fp32 values in host memory: this rank keeps its shard, rounded to nearest. A
  /// master also sets the weights. It is not collective, and throws an Error on this rank if a
  /// moment is not finite, a second moment is negative or a weight would overflow. All ranks must
  /// set the same, and the next step checks that they have. With adaptive8, set the second moment
  /// before the first.
  void set_state(std::size_t parameter, StateKind kind, const ConstBuffer& values);
  void set_step_count(std::size_t parameter, std::int64_t steps);

  [[nodiscard]] AdamWMemory memory() const;
  /// Of the step that is open, or else of the last.
  [[nodiscard]] StepTimes times() const;

 private:
  friend struct detail::OptimizerAccess;
  std::unique_ptr<detail::Optimizer> optimizer_;
  std::unique_ptr<detail::Step> step_;
};

}  // namespace mpx
