// The step that a device decides, so that the host never waits for it.
#include <algorithm>

#include "reduce/float_mode.hpp"
#include "reduce/runtime/device_status.hpp"
#include "step/step.hpp"

namespace mpx {
namespace {

constexpr std::string_view kQueueStep = "ShardedAdamW::queue_step";
constexpr std::string_view kLrFactors = "finite, and 0 or more";

}  // namespace

bool QueuedStep::ready() const {
  return result_ || detail::StatusAccess::on_device(verdict_)->ready();
}

StepResult QueuedStep::get() const {
  if (result_) return *result_;
  const detail::StatusData verdict = detail::StatusAccess::on_device(verdict_)->read();
  const auto has = [&](std::uint32_t bit) { return (verdict.epoch & bit) != 0; };
  const std::string what = std::string(kQueueStep).append(": ");
  if (has(detail::kBadLrFactor))
    detail::reject(what + "lr_factor must be " + std::string(kLrFactors));
  if (has(detail::kUnequalLrFactors))
    throw Error(ErrorCode::mismatch, what + "the ranks disagree on lr_factor");
  if (has(detail::kDiverged)) {
    throw Error(ErrorCode::diverged,
                what + "as many steps in a row had inf or NaN as max_consecutive_skips says" +
                    (has(detail::kAtFloor) ? "; the scale is at its floor" : ""));
  }
  return {{verdict.found_inf != 0, static_cast<float>(verdict.sum_of_squares)},
          has(detail::kAtFloor)};
}

namespace detail {

Ledger& Step::ledger() {
  return ledger_ ? *ledger_ : ledger_.emplace(optimizer_.device, optimizer_.parameters.size());
}

// All that can fail on this rank alone.
void Step::prepare_queue(const StepGroup& group, LossScaler* scaler, const QueueOptions& options) {
  if (scaler != nullptr) {
    const ScalerCore& core = ScalerAccess::core(*scaler);
    if (core.step.checked)
      reject("the scaler has checked other gradients in this step, which only step() can take in");
    if (!ScalerAccess::state(core.fp8).tensors.empty())
      reject("the scaler has fp8 tensors, whose scales the host computes; call step()");
    static_cast<void>(scaler->scale_on(optimizer_.device));
  }
  if (optimizer_.options.compare_every != 0 &&
      Place(options.stream, optimizer_.device).is_captured()) {
    reject(
        "a graph cannot follow compare_every; set that to 0, and call compare_weights() between "
        "replays");
  }
  if (options.lr_factor != nullptr) {
    const ConstBuffer factor = {options.lr_factor, 1, DType::fp32, optimizer_.device.memory()};
    check_buffer(factor, "lr_factor");
    Place(options.stream, optimizer_.device).add(factor, "lr_factor");
  }
  if (optimizer_.device == Device::cpu()) {
    lr_factor_ = options.lr_factor != nullptr ? *options.lr_factor : 1;
    return check_value(is_lr_factor(lr_factor_), "lr_factor", lr_factor_, kLrFactors);
  }
  optimizer_.steps.place(optimizer_.device);
  ledger().reports(group.comm().size());
}

std::optional<QueuedStep> Step::queue(LossScaler* scaler, const QueueOptions& options,
                                      std::optional<bool> ready) {
  const StandardFloatMode mode;
  const Stream stream = options.stream;
  const std::unique_ptr<float, void (*)(float*)> reset(&lr_factor_, [](float* f) { *f = 1; });
  const bool on_host = optimizer_.device == Device::cpu();
  bool all_ready = false;
  std::optional<QueuedStep> queued;
  run_part(kQueueStep, scaler, [&] {
    const StepGroup group(kQueueStep, optimizer_, scaler);
    Rest rest = reduce_rest(group, stream, ready, [&] {
      Scaling scaling = scaling_of(rest_, scaler, stream, /*queued=*/true);
      if (!scaling.fault) scaling.fault = attempt([&] { prepare_queue(group, scaler, options); });
      return scaling;
    });
    all_ready = rest.ready;
    if (!all_ready) return;
    compare_if_due(group, rest, stream);
    if (on_host) return agree_on_gradients(group, rest.fault, scaler, {});

    const Reports reports = gather_reports(group, rest.fault, scaler, options);
    optimizer_.rewrite([&] {
      Status verdict = StatusAccess::unwritten(device_kernels_on(optimizer_.device.index), stream);
      clock_.time(&StepTimes::update, stream,
                  [&] { decide_and_update(reports, scaler, verdict, stream); });
      // After a step that is skipped, this sends the weights that all have already.
      gather_weights(stream, &verdict);
      queued = QueuedStep(verdict);
    });
    optimizer_.edits.clear();
    close();
  });
  if (!all_ready || !on_host) return queued;

  // On the host, it is step().
  apply_as_checked(kQueueStep, scaler, {});
  if (scaler != nullptr) scaler->update_as_agreed();
  return QueuedStep(StepResult(check_, scaler != nullptr && scaler->stats().at_floor));
}

Reports Step::gather_reports(const StepGroup& group, const Fault& fault, const LossScaler* scaler,
                             const QueueOptions& options) {
  const Stream stream = options.stream;
  const auto describe_step = [&](Fingerprint& fingerprint) {
    describe_decision(fingerprint, scaler);
    fingerprint.add("whether there is an lr_factor", options.lr_factor != nullptr);
  };
  // A scaler's communicator needs a device only if it joins several optimizers.
  const Communicator* comm = &optimizer_.comm;
  if (group.is_wider()) {
    const auto is_other = [&](const Membership& rank) { return rank.optimizer != optimizer_.id; };
    if (std::ranges::any_of(group.agree(fault, describe_step), is_other)) comm = &group.comm();
  }
  Agreement agreement = {.operation = kQueueStep, .describe = describe_step};
  if (comm->device() != optimizer_.device) {
    agreement.fault = Error(ErrorCode::invalid_argument,
                            "the scaler joins several optimizers, so its communicator needs the "
                            "device " +
                                to_string(optimizer_.device));
  }

  Reports reports = ledger_->reports(group.comm().size());
  reports.count = comm->size();
  std::vector<ConstBuffer> inputs;
  std::vector<Buffer> outputs;
  const auto report = [&]<class T>(const T* own, T* all) {
    inputs.push_back({own, sizeof(T), DType::uint8, Memory::device});
    outputs.push_back({all, reports.count * sizeof(T), DType::uint8, Memory::device});
  };
  report(StatusAccess::on_device(status_)->data(), reports.statuses);
  if (options.lr_factor == nullptr) reports.lr_factors = nullptr;
  if (options.lr_factor != nullptr) report(options.lr_factor, reports.lr_factors);
  // Another optimizer may have some to report.
  const bool has_sums = measures_shard() || comm != &optimizer_.comm;
  if (!has_sums) reports.sums = nullptr;
  if (has_sums) report(ledger_->sums(), reports.sums);

  clock_.time(&StepTimes::agree, stream, [&] {
    if (has_sums) measure_shard(stream);
    submit(*comm, {.collective = Collective::allgather,
                   .inputs = inputs,
                   .outputs = outputs,
                   .stream = stream,
                   .status = &status_,
                   .agreement = &agreement});
  });
  return reports;
}

void Step::measure_shard(Stream stream) {
  DeviceKernels& kernels = device_kernels_on(optimizer_.device.index);
  ShardSums* const sums = ledger_->sums();
  const double norm_type = optimizer_.options.norm_type;
  kernels.zero(sums, sizeof *sums, stream);
  queue_powers(kernels, own_gradients(/*in_norm=*/false), 2, nullptr, &sums->other_squares, stream);
  if (norm_type != 2 && !has_exact_norm())
    queue_norm(kernels, own_gradients(/*in_norm=*/true), norm_type, &sums->first, &sums->second,
               stream);
  kernels.flush();
  if (!has_exact_norm()) return;
  add_exact_norm(&sums->exact, stream);
  // The reductions' own squares are those of the micro-batches.
  on_status(stream, [&](StatusData* status) {
    kernels.zero(&status->sum_of_squares, sizeof(double), stream);
  });
}

void Step::decide_and_update(const Reports& reports, LossScaler* scaler, const Status& verdict,
                             Stream stream) {
  std::vector<SteppedParameter> parameters;
  parameters.reserve(progress_.size());
  for (std::size_t index = 0; index < progress_.size(); ++index) {
    if (progress_[index] == Progress::reduced) parameters.push_back(stepped(index));
  }
  DeviceKernels& kernels = device_kernels_on(optimizer_.device.index);
  auto& updater = static_cast<DeviceUpdater&>(*optimizer_.updater);
  ScalerCore* const core = scaler != nullptr ? &ScalerAccess::core(*scaler) : nullptr;
  DeviceStatus& own = *StatusAccess::on_device(status_);
  DeviceStatus& result = *StatusAccess::on_device(verdict);

  const Decision decision = {.reports = reports,
                             .own = own.enter(kernels, stream),
                             .norm_type = optimizer_.options.norm_type,
                             .max_norm = optimizer_.options.max_grad_norm.value_or(INFINITY),
                             .scaler = core != nullptr ? core->mirror.enter(stream) : nullptr,
                             .verdict = result.enter(kernels, stream),
                             .clip = ledger_->clip(),
                             .steps = optimizer_.steps.enter(stream),
                             .coefficients = ledger_->coefficients()};
  updater.decide(decision, parameters, stream);
  optimizer_.steps.leave(stream, /*changed=*/true);
  if (core != nullptr) {
    core->mirror.leave(stream, /*changed=*/true);
    core->step = {};
    ++core->updates;
  }
  for (const Part& part : optimizer_.shard.parts()) {
    const Holding* const held = optimizer_.shard.holding(part);
    if (held != nullptr && progress_[part.parameter] == Progress::reduced)
      updater.update_as_decided(*held, part, decision, stream);
  }
  updater.flush();
  if (residuals_) residuals_->undo(stream, decision.verdict);
  result.leave(kernels, stream);
  own.leave(kernels, stream);
}

}  // namespace detail
}  // namespace mpx
