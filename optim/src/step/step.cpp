#include "step/step.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "comm/deferred.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/runtime/device_status.hpp"
#include "reduce/runtime/pending.hpp"
#include "scaler/scaler_core.hpp"
#include "state/access.hpp"

namespace mpx::detail {
namespace {

constexpr double kLargestNorm = 0x1p63;

// For a parameter's element 0. Nothing here depends on the ranks or on the parameters' order.
Coefficients coefficients_of(const Parameter& parameter, const AdamWOptions& options,
                             std::int64_t step, float clip) {
  const Hyperparameters h = hyperparameters(options, parameter.group);
  const double first = 1 - std::pow(h.beta1, static_cast<double>(step));
  const double root = std::sqrt(1 - std::pow(h.beta2, static_cast<double>(step)));
  const XXH128_hash_t key = XXH3_128bits_withSeed(
      &step, sizeof step,
      XXH3_64bits_withSeed(parameter.name.data(), parameter.name.size(), options.seed));
  const auto single = [](double value) { return static_cast<float>(value); };
  const auto noise = [](std::uint64_t bits) {
    return Noise{static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32)};
  };
  return {.beta1 = single(h.beta1),
          .into_first = single((h.maximize ? -clip : clip) * (1 - h.beta1)),
          .beta2 = single(h.beta2),
          .into_second = single(clip * std::sqrt(1 - h.beta2)),
          .decay = single(1 - h.lr * h.weight_decay),
          .step_size = single(h.lr / first * root),
          .eps = single(h.eps * root),
          .first_noise = noise(key.low64),
          .second_noise = noise(key.high64)};
}

}  // namespace

Step::Step(Optimizer& optimizer)
    : optimizer_(optimizer),
      progress_(optimizer.parameters.size()),
      clock_(optimizer.device),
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

void Step::wait_for(std::size_t parameter) {
  if (in_background_[parameter]) wait();
}

void Step::discard() {
  wait();
  failure_.reset();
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
  discard();
  std::optional<PartResiduals> taken;
  agree(optimizer_.comm, "ShardedAdamW::set_error_feedback", attempt([&] {
          taken.emplace(feedback, optimizer_.comm, optimizer_.parameters, optimizer_.shard,
                        optimizer_.device);
        }));
  residuals_ = std::move(taken);
  residuals_->state().mark_used();
  residuals_->state().has_optimizer = true;
}

bool Step::feeds_back() const { return residuals_ && optimizer_.options.wire != Wire::exact; }

void Step::close() {
  std::fill(progress_.begin(), progress_.end(), Progress::waiting);
  loss_scale_.reset();
  check_.reset();
}

std::size_t Step::bytes() const {
  return bytes_of(progress_) + bytes_of(presence_) + bytes_of(rest_) +
         (zeros_ ? kZeros * sizeof(float) : 0);
}

void Step::check_same_scale(float scale) const {
  if (loss_scale_.value_or(scale) == scale) return;
  reject("the loss scale is " + number_text(scale) + ", but was " + number_text(*loss_scale_) +
         " when the step was opened; give every part of a step the same scaler");
}

// For any norm but the 2-norm, which the reduction gives.
PartialNorm Step::measured_norm(Stream stream) const {
  std::vector<ConstBuffer> gradients;
  for (const Part& part : optimizer_.shard.parts()) {
    const Holding* held = optimizer_.shard.holding(part);
    if (held == nullptr || progress_[part.parameter] != Progress::reduced) continue;
    if (optimizer_.parameters[part.parameter].in_norm) gradients.push_back(held->gradients());
  }
  return measure_norm(gradients, optimizer_.options.norm_type, Place(stream, optimizer_.device));
}

GradientCheck Step::finish(std::string_view what, LossScaler* scaler, Stream stream) {
  const StandardFloatMode mode;
  run_part(what, scaler, [&] {
    rest_.clear();
    for (std::size_t index = 0; index < progress_.size(); ++index) {
      if (progress_[index] == Progress::waiting) rest_.push_back(index);
    }
    const StepGroup group(what, optimizer_, scaler);
    const Fault fault = group.in_group([&] {
      reduce_listed(what, rest_, scaling_of(rest_, scaler), stream);
      // Buckets may have been reduced on other streams.
      if (optimizer_.options.norm_type != 2 && optimizer_.device != Device::cpu())
        optimizer_.comm.barrier({stream});
    });
    check_ = agree_on_gradients(group, fault, scaler, stream);
  });
  return *check_;
}

GradientCheck Step::agree_on_gradients(const StepGroup& group, const Fault& fault,
                                       LossScaler* scaler, Stream stream) {
  const AdamWOptions& options = optimizer_.options;
  const double max_norm = options.max_grad_norm.value_or(INFINITY);
  ScalerCore* const core = scaler != nullptr ? &ScalerAccess::core(*scaler) : nullptr;

  // The first of these to read the device waits for it, and what the others read lies before that.
  PartialNorm own;
  if (!fault && options.norm_type != 2)
    clock_.time(&StepTimes::agree, [&] { own = measured_norm(stream); });
  const StatusData latest = StatusAccess::read(*latest_);
  const StatusData counted = latest_ == &counted_ ? latest : StatusAccess::read(counted_);
  const StatusData replicas = latest_ == &replicas_ ? latest : StatusAccess::read(replicas_);
  if (options.norm_type == 2) own = {1, counted.sum_of_squares};
  const bool flagged = counted.found_inf != 0 || replicas.found_inf != 0 ||
                       (core != nullptr && core->step.found_inf());

  std::vector<Share> shares;
  clock_.time(&StepTimes::agree, [&] {
    shares = group.agree(fault,
                         [&](Terms& terms) {
                           terms.add("max_grad_norm", max_norm);
                           terms.add("norm_type", options.norm_type);
                         },
                         {flagged ? 1.0 : 0.0, own.unit, own.sum, replicas.sum_of_squares});
  });

  bool found_inf = false;
  double replica_squares = 0;
  std::vector<PartialNorm> parts;
  parts.reserve(shares.size());
  for (const auto& [flag, unit, sum, squares, id, ranks] : shares) {
    found_inf = found_inf || flag != 0;
    parts.push_back({unit, sum});
    replica_squares += squares;
  }
  const auto norm = static_cast<float>(combine_norms(parts, options.norm_type));
  clip_ = clip_factor(norm, max_norm);
  // No element is larger than a norm that it is part of.
  found_inf = found_inf || !(double{norm} * clip_ < kLargestNorm &&
                             std::sqrt(replica_squares) * clip_ < kLargestNorm);
  if (core != nullptr) {
    core->step.record(found_inf);
    core->step.grad_norm = norm;
    core->step.optimizers.insert(optimizer_.id);
  }
  return {found_inf, norm};
}

void Step::update_shard(Stream stream) {
  const AdamWOptions& options = optimizer_.options;
  for (std::size_t index = 0; index < progress_.size(); ++index) {
    if (progress_[index] != Progress::reduced) continue;
    const Parameter& parameter = optimizer_.parameters[index];
    const std::int64_t step = ++optimizer_.steps[index];
    for (const Part& part : optimizer_.shard.parts_of(index)) {
      const Holding* held = optimizer_.shard.holding(part);
      if (held == nullptr) continue;
      optimizer_.updater->update(
          *held, coefficients_of(parameter, options, step, clip_).from(part.first), stream);
    }
  }
  optimizer_.updater->flush();
}

bool Step::apply(LossScaler* scaler, Stream stream) {
  const std::string_view what = "ShardedAdamW::apply";
  const auto confirm = [&] {
    OpenStep* const open = scaler != nullptr ? &ScalerAccess::core(*scaler).step : nullptr;
    const auto check = [&] {
      if (!check_) reject("there is no finished step; call finish() first");
      check_same_scale(scale_of(scaler));
      Place(stream, optimizer_.device).reject_capture();
      if (open != nullptr && !open->optimizers.contains(optimizer_.id)) {
        reject(
            "the scaler is not in this step; give it to finish() too, and update() it after "
            "apply()");
      }
    };
    const StepGroup group(what, optimizer_, scaler);
    const Fault fault = group.in_group([&] {
      agree(optimizer_.comm, what, attempt(check), [&](Terms& terms) {
        describe(terms, optimizer_.options);
        describe_edits(terms, optimizer_);
      });
    });
    // The flag may have been raised since, by another optimizer or by the trainer.
    for (const Share& share :
         group.agree(fault, {}, {open != nullptr && open->found_inf() ? 1.0 : 0.0})) {
      if (share[0] != 0) check_ = {true, check_->grad_norm()};
    }
  };
  run_part(what, scaler, [&] { clock_.time(&StepTimes::agree, confirm); });
  return apply_as_checked(what, scaler, stream);
}

bool Step::apply_as_checked(std::string_view what, const LossScaler* scaler, Stream stream) {
  const StandardFloatMode mode;
  const bool applied = !check_->found_inf();
  run_part(what, scaler, [&] {
    if (!applied) return;
    optimizer_.rewrite([&] {
      clock_.time(&StepTimes::update, stream, [&] { update_shard(stream); });
      clock_.time(&StepTimes::gather, stream, [&] {
        optimizer_.gather_weights(
            [&](std::size_t index) { return progress_[index] == Progress::reduced; }, stream);
      });
    });
  });
  if (residuals_) applied ? residuals_->keep() : residuals_->undo(stream);
  optimizer_.edits.clear();
  close();
  return applied;
}

}  // namespace mpx::detail
