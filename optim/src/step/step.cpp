#include "step/step.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/runtime/device_status.hpp"
#include "reduce/runtime/pending.hpp"
#include "scaler/norm.hpp"
#include "state/access.hpp"
#include "state/floor.hpp"
#include "state/reshard.hpp"

namespace mpx::detail {
namespace {

// In steps.
constexpr std::size_t kFloorInterval = 64;
constexpr std::size_t kFirstFloorCount = 7;

// What a rank tells the others once the gradients are reduced.
struct Report : Membership {
  PartialNorm norm = {};
  double other_squares = 0;  // Of the parameters that are not in the norm.
  ExactSum exact = {};
  FloorCount floor = {};
  Findings findings = {};
  std::array<char, 5> unused = {};
};

}  // namespace

Step::Step(Optimizer& optimizer)
    : optimizer_(optimizer),
      plan_(optimizer),
      earlier_(optimizer),
      clock_(optimizer.device),
      progress_(optimizer.parameters.size()),
      status_(optimizer.device),
      in_background_(progress_.size()) {}

Step::~Step() {
  if (background_) background_->join();
}

void Step::wait() {
  if (!background_) return;
  const std::shared_ptr<Pending> latest = std::exchange(background_, nullptr);
  in_background_.assign(progress_.size(), false);
  try {
    latest->wait();
  } catch (const std::exception&) {
    cancel(optimizer_.comm);  // It was interrupted, and the background still uses this object.
    throw;
  }
}

void Step::discard() {
  wait();
  close_unapplied();
}

void Step::close_unapplied() {
  close();
  if (!residuals_ || !residuals_->changed()) return;
  optimizer_.kernels().wait_for_all();
  residuals_->undo({});
  optimizer_.kernels().wait({});
}

void Step::take_feedback(const ErrorFeedback& feedback) {
  constexpr std::string_view kWhat = "ShardedAdamW::set_error_feedback";
  discard();
  reshard(kWhat, optimizer_, optimizer_.parts_in(Runs::few));
  std::optional<PartResiduals> taken;
  const Fault fault = attempt([&] { taken.emplace(feedback, optimizer_); });
  agree(optimizer_.comm, {kWhat, fault});
  residuals_ = std::move(taken);
  residuals_->state().mark_used();
  residuals_->state().has_optimizer = true;
}

std::optional<GradientCheck> Step::finish(std::string_view what, LossScaler* scaler, Stream stream,
                                          std::optional<bool> ready) {
  const StandardFloatMode mode;
  std::optional<GradientCheck> check;
  run_part(what, scaler, [&] {
    const StepGroup group(what, optimizer_, scaler);
    Rest rest = reduce_rest(group, stream, ready, [&] {
      const Fault captured = attempt([&] { Place(stream, optimizer_.device).reject_capture(); });
      return captured ? Scaling{.fault = captured, .wider = group.is_wider()}
                      : scaling_of(rest_, scaler, stream);
    });
    if (!rest.ready) return;
    compare_if_due(group, rest, stream);
    agree_on_gradients(group, rest.fault, scaler, stream);
    check = check_;
  });
  return check;
}

// Before the update, so that gradients which came from damaged weights change nothing.
void Step::compare_if_due(const StepGroup& group, Rest& rest, Stream stream) {
  const std::int64_t every = optimizer_.options.compare_every;
  if (rest.fault || every == 0 || ++uncompared_ < every) return;
  rest.fault = group.in_optimizer([&] {
    optimizer_.compare_weights({.operation = group.what(), .wider = group.is_wider()}, stream);
    uncompared_ = 0;
  });
}

// The reduction itself gives the 2-norm of the parameters that are in the norm.
bool Step::measures_shard() const {
  return optimizer_.options.norm_type != 2 || accumulates() ||
         !std::ranges::all_of(optimizer_.parameters, &Parameter::in_norm);
}

std::vector<const Holding*> Step::own_parts(bool in_norm) const {
  std::vector<const Holding*> parts;
  for (const Part& part : optimizer_.shard.parts()) {
    const Holding* held = optimizer_.shard.holding(part);
    if (held == nullptr || progress_[part.parameter] != Progress::reduced) continue;
    if (optimizer_.parameters[part.parameter].in_norm == in_norm) parts.push_back(held);
  }
  return parts;
}

std::vector<ConstBuffer> Step::own_gradients(bool in_norm) const {
  std::vector<ConstBuffer> gradients;
  for (const Holding* const held : own_parts(in_norm)) gradients.push_back(held->gradients());
  return gradients;
}

void Step::describe_decision(Fingerprint& fingerprint, const LossScaler* scaler) const {
  fingerprint.add("max_grad_norm", optimizer_.options.max_grad_norm.value_or(INFINITY));
  fingerprint.add("norm_type", optimizer_.options.norm_type);
  fingerprint.add("lr_factor", lr_factor_);
  if (scaler != nullptr) ScalerAccess::core(*scaler).describe_progress(fingerprint);
}

void Step::agree_on_gradients(const StepGroup& group, const Fault& fault, LossScaler* scaler,
                              Stream stream) {
  const double norm_type = optimizer_.options.norm_type;
  const double max_norm = optimizer_.options.max_grad_norm.value_or(INFINITY);
  ScalerCore* const core = scaler != nullptr ? &ScalerAccess::core(*scaler) : nullptr;

  // The first of these to read the device waits for it, and what the others read lies before that.
  Report own;
  const auto measure = [&] {
    const Place place(stream, optimizer_.device);
    LocalCall others(place);
    queue_powers(others.kernels(), own_gradients(/*in_norm=*/false), 2, nullptr,
                 &others.status()->sum_of_squares, stream);
    const bool exact_on_device = has_exact_norm() && optimizer_.device != Device::cpu();
    ExactSum* const exact = exact_on_device ? &ledger().sums()->exact : &own.exact;
    if (exact_on_device) {
      device_kernels_on(optimizer_.device.index).zero(exact, sizeof *exact, stream);
      others.kernels().flush();
    }
    if (has_exact_norm()) {
      add_exact_norm(exact, stream);
    } else if (norm_type != 2) {
      own.norm = measure_norm(own_gradients(/*in_norm=*/true), norm_type, place);
    }
    own.other_squares = others.read().sum_of_squares;
    if (exact_on_device) others.kernels().download(&own.exact, exact, sizeof *exact);
  };
  if (!fault && measures_shard()) clock_.time(&StepTimes::agree, measure);
  const StatusData status = StatusAccess::read(status_);
  if (norm_type == 2 && !has_exact_norm()) own.norm = {1, status.sum_of_squares};
  if (!fault && decided_ % kFloorInterval == kFirstFloorCount) {
    for (const Holding* const held : own_parts(/*in_norm=*/true))
      count_floor(*held, decided_ / kFloorInterval, optimizer_.kernels(), own.floor);
  }
  if (core != nullptr) own.findings = core->findings();
  own.findings.merge({true, status.found_inf != 0});

  const auto describe_norm = [&](Fingerprint& into) { describe_decision(into, scaler); };
  std::vector<Report> reports;
  clock_.time(&StepTimes::agree, [&] { reports = group.agree(fault, describe_norm, own); });
  Findings all;
  double other_squares = 0;
  FloorCount floor;
  for (const Report& report : reports) {
    all.merge(report.findings);
    other_squares += report.other_squares;
    floor = {floor.seen + report.floor.seen, floor.stalled + report.floor.stalled};
  }
  const double exact = ExactSum::total(reports.size(), [&](std::size_t rank, unsigned digit) {
    return reports[rank].exact.digits[digit];
  });
  const double norm = whole_norm(
      reports.size(), [&](std::size_t rank) { return reports[rank].norm; }, exact, norm_type);
  const Judgement judgement = judge(all.found_inf, norm, other_squares, max_norm);
  ++decided_;
  all.found_inf = judgement.found_inf;
  clip_ = judgement.clip;
  state_ = State::finished;
  check_ = {all.found_inf, judgement.norm,
            floor.seen > 0 ? floor.stalled / floor.seen : check_.stalled_fraction()};
  if (core == nullptr) return;
  core->step.settle(all);
  core->step.grad_norm = judgement.norm;
  core->step.optimizers.insert(optimizer_.id);
}

SteppedParameter Step::stepped(std::size_t index) const {
  const Parameter& parameter = optimizer_.parameters[index];
  const AdamWOptions& options = optimizer_.options;
  return {index, XXH3_64bits_withSeed(parameter.name.data(), parameter.name.size(), options.seed),
          hyperparameters(options, parameter.group)};
}

void Step::enqueue_update(Stream stream) {
  optimizer_.steps.edit([&](std::span<std::int64_t> steps) {
    for (std::size_t index = 0; index < progress_.size(); ++index) {
      if (progress_[index] != Progress::reduced) continue;
      ++steps[index];
      for (const Part& part : optimizer_.shard.parts_of(index)) {
        const Holding* held = optimizer_.shard.holding(part);
        if (held == nullptr) continue;
        const SteppedParameter own = stepped(index);
        const Coefficients coefficients =
            coefficients_of(own.hyperparameters, own.seed, steps[index], clip_, lr_factor_);
        optimizer_.updater->update(*held, coefficients.from(part.first), stream);
      }
    }
  });
  optimizer_.updater->flush();
}

void Step::gather_weights(Stream stream, Status* status) {
  clock_.time(&StepTimes::gather, stream, [&] {
    optimizer_.gather_weights(
        [&](std::size_t index) { return progress_[index] == Progress::reduced; }, stream, status);
  });
}

bool Step::apply(LossScaler* scaler, Stream stream) {
  const std::string_view what = "ShardedAdamW::apply";
  const auto confirm = [&] {
    OpenStep* const open = scaler != nullptr ? &ScalerAccess::core(*scaler).step : nullptr;
    const auto check = [&] {
      if (state_ != State::finished) reject("there is no finished step; call finish() first");
      check_same_scale(scale_of(scaler));
      Place(stream, optimizer_.device).reject_capture();
      if (open != nullptr && !open->optimizers.contains(optimizer_.id)) {
        reject(
            "the scaler is not in this step; give it to finish() too, and update() it after "
            "apply()");
      }
    };
    const StepGroup group(what, optimizer_, scaler);
    const auto describe_step = [&](Fingerprint& fingerprint) { describe(fingerprint, optimizer_); };
    Agreement own{what, attempt(check), describe_step, group.is_wider()};
    if (group.is_wider()) own = {what, group.in_optimizer([&] { agree(optimizer_.comm, own); })};
    // The flag may have been raised since, by another optimizer or by the trainer.
    Report report;
    report.findings.found_inf = open != nullptr && open->found_inf();
    for (const Report& other : group.agree(own.fault, own.describe, report)) {
      if (other.findings.found_inf) check_ = {true, check_.grad_norm(), check_.stalled_fraction()};
    }
  };
  run_part(what, scaler, [&] { clock_.time(&StepTimes::agree, confirm); });
  return apply_as_checked(what, scaler, stream);
}

bool Step::apply_as_checked(std::string_view what, const LossScaler* scaler, Stream stream) {
  const StandardFloatMode mode;
  const bool applied = !check_.found_inf();
  run_part(what, scaler, [&] {
    if (!applied) return;
    optimizer_.rewrite([&] {
      clock_.time(&StepTimes::update, stream, [&] { enqueue_update(stream); });
      gather_weights(stream);
    });
  });
  if (residuals_) applied ? residuals_->keep() : residuals_->undo(stream);
  optimizer_.edits.clear();
  close();
  return applied;
}

}  // namespace mpx::detail
