// A step is three collectives:
//
//   1. reduce   a reduce_scatter of the gradients, in one call or a bucket at a time. Its handshake
//               also compares the options, and carries any fault or change of plan.
//   2. finish   an allgather of each rank's flag and part of the norm
//   3. apply    AdamW on each rank's shard, and an allgather of the weights
//
//   closed --reduce--> open --finish--> finished --apply--> closed
//
// accumulate() ends a micro-batch and leaves the step open. finish() then takes the mean of all.
//
// queue() is finish and apply with the host left out: the reports are gathered on the device, a
// kernel decides, and the update depends on that.
//
// An error closes the step, but one in the background leaves it `failed` until the caller hears.
#pragma once

#include "step/clock.hpp"
#include "step/group.hpp"
#include "step/ledger.hpp"
#include "step/partial_sums.hpp"
#include "step/plan.hpp"

namespace mpx::detail {

// `what` names the caller's call in errors, and `scaler` may be null.
class Step {
 public:
  explicit Step(Optimizer& optimizer);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  // These are collective. If one throws, the step is discarded.
  void reduce(std::string_view what, Indices indices, const LossScaler* scaler, Stream stream);
  Result reduce_async(Indices indices, const LossScaler* scaler, Stream stream);
  void accumulate(Stream stream);
  // If `ready` is set, it returns nullopt unless that is true on all ranks.
  std::optional<GradientCheck> finish(std::string_view what, LossScaler* scaler, Stream stream,
                                      std::optional<bool> ready = {});
  bool apply(LossScaler* scaler, Stream stream);
  // finish() and apply(), with no agreement between them.
  std::optional<GradientCheck> run(LossScaler* scaler, Stream stream, std::optional<bool> ready) {
    const std::optional<GradientCheck> check = finish("ShardedAdamW::step", scaler, stream, ready);
    if (check) apply_as_checked("ShardedAdamW::step", scaler, stream);
    return check;
  }
  // The same, and the scaler's update, with no wait for a device.
  std::optional<QueuedStep> queue(LossScaler* scaler, const QueueOptions& options,
                                  std::optional<bool> ready);

  void discard();
  // Returns once the background no longer reads this parameter.
  void wait_for(std::size_t parameter) {
    if (in_background_[parameter]) wait();
  }

  // Collective.
  void take_feedback(const ErrorFeedback& feedback);

  [[nodiscard]] StepTimes times() const { return clock_.times(); }
  [[nodiscard]] std::size_t partial_sum_bytes() const { return earlier_.bytes(); }
  [[nodiscard]] std::size_t bytes() const {
    return bytes_of(progress_) + bytes_of(rest_) + plan_.bytes() + (ledger_ ? ledger_->bytes() : 0);
  }

 private:
  enum class State : std::uint8_t { closed, open, finished, failed };
  enum class Progress : std::uint8_t { waiting, absent, reduced };
  enum class Ends : std::uint8_t { nothing, micro_batch, step };  // Of a reduction.
  // The bits of Agreement::changes.
  static constexpr std::uint16_t kGradientsChanged = 1;
  static constexpr std::uint16_t kNotReady = 2;

  // The scale that a step's gradients carry. Where only the device knows it, the version of the
  // scaler's state stands for it.
  struct LossScale {
    float value = 1;
    Mirrored<ScalerState>* on_device = nullptr;
    std::uint64_t version = 0;

    bool operator==(const LossScale&) const = default;
  };
  // All that a reduction needs of the scaler, which the caller may go on using meanwhile.
  struct Scaling {
    LossScale scale = {};
    Fault fault = {};
    bool wider = false;
    bool captured = false;
  };
  // The outcome of the step's last reduction, for the agreement that follows.
  struct Rest {
    Fault fault;
    bool ready;
  };

  // Waits for the background, and runs a part of the step. If that throws, the step is discarded,
  // or a second try would take some gradients from the first.
  template <class Action>
  void run_part(std::string_view what, const LossScaler* scaler, const Action& action) {
    try {
      wait();
      action();
    } catch (const std::exception&) {
      discard();
      fail_collectively(what, optimizer_.comm, comm_of(scaler));
    }
  }
  void wait();
  void close() {
    state_ = State::closed;
    sealed_ = false;
    earlier_.clear();
    progress_.assign(progress_.size(), Progress::waiting);
  }
  void close_unapplied();

  // In reduction.cpp.
  [[nodiscard]] LossScale scale_of(const LossScaler* scaler, bool avoid_host = false) const;
  void check_same_scale(const LossScale& scale) const;
  [[nodiscard]] Scaling scaling_of(Indices indices, const LossScaler* scaler, Stream stream,
                                   bool queued = false) const;
  [[nodiscard]] PartResiduals* feedback();
  void check_reducible(Indices indices, const Scaling& scaling, Stream stream);
  void make_factors(const LossScale& scale, double divisor, StatusData* to_clear, Stream stream);
  void open(const LossScale& scale, Stream stream);
  std::uint16_t reduce_listed(std::string_view what, Indices indices, const Scaling& scaling,
                              Stream stream, Ends ends = Ends::nothing);
  void list_rest(bool all);
  // `scaling` is asked once rest_ has been listed.
  Rest reduce_rest(const StepGroup& group, Stream stream, std::optional<bool> ready,
                   const std::function<Scaling()>& scaling);
  void enqueue_reduction(const Agreement& agreement, const LossScale& scale, Stream stream);

  // In accumulation.cpp.
  [[nodiscard]] bool accumulates() const { return sealed_ || earlier_.count() != 0; }
  // Whether the gradients have been sent with the loss scale in them, if there is one.
  [[nodiscard]] bool is_scale_late() const {
    return state_ == State::open && accumulates() && loss_scale_ == LossScale();
  }
  void on_status(Stream stream, const std::function<void(StatusData*)>& work);
  [[nodiscard]] std::vector<bool> reduced() const;
  void next_micro_batch(Stream stream);
  void take_mean(const LossScale& scale, Stream stream);
  [[nodiscard]] bool has_exact_norm() const;
  void add_exact_norm(ExactSum* sum, Stream stream);

  [[nodiscard]] bool measures_shard() const;
  [[nodiscard]] std::vector<const Holding*> own_parts(bool in_norm) const;
  [[nodiscard]] std::vector<ConstBuffer> own_gradients(bool in_norm) const;
  // Collective. A mismatch becomes `rest.fault`.
  void compare_if_due(const StepGroup& group, Rest& rest, Stream stream);
  void describe_decision(Fingerprint& fingerprint, const LossScaler* scaler) const;
  void agree_on_gradients(const StepGroup& group, const Fault& fault, LossScaler* scaler,
                          Stream stream);
  bool apply_as_checked(std::string_view what, const LossScaler* scaler, Stream stream);
  [[nodiscard]] SteppedParameter stepped(std::size_t index) const;
  void enqueue_update(Stream stream);
  void gather_weights(Stream stream, Status* status = nullptr);

  // In queued.cpp.
  Ledger& ledger();
  void prepare_queue(const StepGroup& group, LossScaler* scaler, const QueueOptions& options);
  Reports gather_reports(const StepGroup& group, const Fault& fault, const LossScaler* scaler,
                         const QueueOptions& options);
  void decide_and_update(const Reports& reports, LossScaler* scaler, const Status& verdict,
                         Stream stream);
  void measure_shard(Stream stream);

  Optimizer& optimizer_;
  StepPlan plan_;
  PartialSums earlier_;
  std::optional<PartResiduals> residuals_;
  std::optional<Ledger> ledger_;
  StepClock clock_;
  std::vector<std::size_t> rest_;  // What finish() reduces.

  State state_ = State::closed;
  std::vector<Progress> progress_;  // By parameter.
  bool sealed_ = false;             // Whether accumulate() has ended the latest micro-batch.
  std::size_t decided_ = 0;         // Steps, by the host.
  std::int64_t uncompared_ = 0;     // Steps since the weights were compared.
  float lr_factor_ = 1;

  // Valid from State::open on.
  LossScale loss_scale_;
  bool summed_ = false;  // Whether the gradients have yet to be divided by the number of ranks.
  bool captured_ = false;
  Status status_;

  // Valid in State::finished.
  GradientCheck check_ = {false, 0};
  float clip_ = 1;

  // Valid in State::failed, where the gradients reduced earlier are lost.
  Fault failure_;
  bool out_of_step_ = false;

  std::vector<bool> in_background_;      // By parameter. Only the caller's thread touches it.
  std::shared_ptr<Pending> background_;  // The latest reduction there.
};

}  // namespace mpx::detail
