#include "step.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cohort.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/kernels.hpp"
#include "scaler/scaler_core.hpp"
#include "update.hpp"

namespace mpx::detail {
namespace {

constexpr std::size_t kZeros = std::size_t{1} << 18;
constexpr double kLargestNorm = 0x1p63;
// With this many bytes of reduced gradients, a step goes through five times as many.
constexpr std::size_t kStreamingBytes = std::size_t{8} << 20;

// Adds its lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(std::chrono::duration<double>& total) : total_(total) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { total_ += std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::duration<double>& total_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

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

float scale_of(const LossScaler* scaler) { return scaler != nullptr ? scaler->scale() : 1; }

}  // namespace

Step::Step(Optimizer& optimizer) : optimizer_(optimizer), progress_(optimizer.parameters.size()) {}

void Step::discard() {
  std::fill(progress_.begin(), progress_.end(), Progress::waiting);
  loss_scale_.reset();
  check_.reset();
  counted_.reset();
  replicas_.reset();
}

std::size_t Step::bytes() const {
  return bytes_of(progress_) + bytes_of(presence_) + bytes_of(rest_) +
         (zeros_ ? kZeros * sizeof(float) : 0);
}

// Otherwise a second try would take some gradients from the first.
template <class Action>
auto Step::or_discard(const Action& action) {
  try {
    return action();
  } catch (const Error&) {
    discard();
    throw;
  }
}

void Step::check_same_scale(const LossScaler* scaler) const {
  if (loss_scale_.value_or(scale_of(scaler)) == scale_of(scaler)) return;
  refuse("the loss scale is " + number_text(scale_of(scaler)) + ", but was " +
         number_text(*loss_scale_) +
         " when the step was opened; give every part of a step the same scaler");
}

void Step::check_reducible(std::span<const std::size_t> indices, const LossScaler* scaler) {
  optimizer_.check_whole();
  if (check_) refuse("the step was finished already; call apply() or discard() after finish()");
  check_same_scale(scaler);
  const OpenStep* const open = scaler != nullptr ? &ScalerAccess::core(*scaler).step : nullptr;
  if (open != nullptr && open->optimizers.contains(optimizer_.id)) {
    refuse("the scaler is still in the step before; call its update() after each finish()");
  }
  std::vector<Progress> progress = progress_;
  for (const std::size_t index : indices) {
    optimizer_.check_index(index);
    const Parameter& parameter = optimizer_.parameters[index];
    about([&] { return title(parameter.name); },
          [&] {
            if (std::exchange(progress[index], Progress::reduced) != Progress::waiting)
              refuse("it is reduced twice in one step");
            check_gradient(parameter);
            if (open != nullptr && parameter.gradient.data != nullptr)
              open->check_still_scaled(parameter.gradient);
          });
  }
}

void Step::share_presence(std::string_view what, std::span<const std::size_t> indices) {
  presence_.clear();
  for (const std::size_t index : indices) {
    const ConstBuffer& gradient = optimizer_.parameters[index].gradient;
    const auto code = static_cast<std::uint8_t>(index_of(gradient.dtype) + 1);
    presence_.push_back(gradient.data == nullptr
                            ? Presence{.lacking = 1}
                            : Presence{code, static_cast<std::uint8_t>(~code)});
  }
  optimizer_.comm.allreduce(
      Buffer{presence_.data(), presence_.size() * sizeof(Presence), DType::uint8}, {.op = Op::max});

  bool needs_zeros = false;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Presence& presence = presence_[i];
    const Parameter& parameter = optimizer_.parameters[indices[i]];
    if (presence.highest == 0) continue;
    needs_zeros = needs_zeros || presence.lacking != 0;
    if (presence.highest == static_cast<std::uint8_t>(~presence.lowest)) continue;
    agree(optimizer_.comm, what, {}, [&](Terms& terms) {
      terms.about("parameter", parameter.name);
      terms.add("the gradient's dtype",
                parameter.gradient.data == nullptr ? "" : to_string(parameter.gradient.dtype));
    });
  }
  if (!needs_zeros || zeros_) return;
  std::shared_ptr<std::byte> zeros;
  agree(optimizer_.comm, what,
        attempt([&] { zeros = host_kernels().allocate(kZeros * sizeof(float)); }));
  zeros_ = std::move(zeros);
}

void Step::add_gradient(std::size_t parameter, const Presence& presence) {
  const ConstBuffer& gradient = optimizer_.parameters[parameter].gradient;
  const ConstBuffer zeros{zeros_.get(), kZeros, static_cast<DType>(presence.highest - 1)};
  for (const Part& part : optimizer_.shard.parts_of(parameter)) {
    const Holding* held = optimizer_.shard.holding(part);
    // All ranks cut a part alike, so that those without a gradient need only so many zeros.
    const std::size_t piece = presence.lacking != 0 ? kZeros : part.count;
    for (std::size_t first = 0; first < part.count; first += piece) {
      const std::size_t count = std::min(piece, part.count - first);
      optimizer_.call.add(gradient.data != nullptr ? slice(gradient, part.first + first, count)
                                                   : slice(zeros, 0, count),
                          held != nullptr ? Buffer{held->gradient + first, count} : Buffer(),
                          part.owner);
    }
  }
}

void Step::reduce(std::string_view what, std::span<const std::size_t> indices,
                  const LossScaler* scaler) {
  or_discard([&] { reduce_listed(what, indices, scaler); });
}

void Step::reduce_listed(std::string_view what, std::span<const std::size_t> indices,
                         const LossScaler* scaler) {
  if (!loss_scale_) times_ = {};
  const Stopwatch stopwatch(times_.reduce);
  agree(optimizer_.comm, what, attempt([&] { check_reducible(indices, scaler); }),
        [&](Terms& terms) {
          describe(terms, optimizer_.options);
          terms.add("the loss scale", scale_of(scaler));
          terms.add("the number of parameters to reduce", static_cast<double>(indices.size()));
          for (const std::size_t index : indices)
            terms.add("the next parameter to reduce", optimizer_.parameters[index].name);
        });
  share_presence(what, indices);

  for (const bool in_norm : {true, false}) {
    optimizer_.call.clear();
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (presence_[i].highest != 0 && optimizer_.parameters[indices[i]].in_norm == in_norm)
        add_gradient(indices[i], presence_[i]);
    }
    if (optimizer_.call.empty()) continue;
    optimizer_.call.submit(optimizer_.comm,
                           {.collective = Collective::reduce_scatter,
                            .op = Op::mean,
                            .accum = optimizer_.options.accum,
                            .scale = inverse_of(scale_of(scaler)),
                            .sum_squares = true,
                            .streaming = optimizer_.shard.memory().gradients >= kStreamingBytes,
                            .status = in_norm ? &counted_ : &replicas_});
  }
  loss_scale_ = scale_of(scaler);
  for (std::size_t i = 0; i < indices.size(); ++i) {
    progress_[indices[i]] = presence_[i].highest != 0 ? Progress::reduced : Progress::absent;
  }
}

PartialNorm Step::own_norm() const {
  if (optimizer_.options.norm_type == 2) return {1, StatusAccess::data(counted_).sum_of_squares};
  std::vector<ConstBuffer> gradients;
  for (const Part& part : optimizer_.shard.parts()) {
    const Holding* held = optimizer_.shard.holding(part);
    if (held == nullptr || progress_[part.parameter] != Progress::reduced) continue;
    if (optimizer_.parameters[part.parameter].in_norm)
      gradients.push_back({held->gradient, held->count});
  }
  return measure_norm(gradients, optimizer_.options.norm_type, {});
}

GradientCheck Step::finish(std::string_view what, LossScaler* scaler) {
  const StandardFloatMode mode;
  return *(check_ = or_discard([&] { return settle(what, scaler); }));
}

GradientCheck Step::settle(std::string_view what, LossScaler* scaler) {
  rest_.clear();
  for (std::size_t index = 0; index < progress_.size(); ++index) {
    if (progress_[index] == Progress::waiting) rest_.push_back(index);
  }
  const Cohort cohort(what, optimizer_, scaler);
  const Fault fault = cohort.in_group([&] { reduce_listed(what, rest_, scaler); });

  const Stopwatch stopwatch(times_.agree);
  const AdamWOptions& options = optimizer_.options;
  const double max_norm = options.max_grad_norm.value_or(INFINITY);
  ScalerCore* const core = scaler != nullptr ? &ScalerAccess::core(*scaler) : nullptr;
  const bool flagged =
      counted_.found_inf() || replicas_.found_inf() || (core != nullptr && core->step.found_inf);
  const PartialNorm own = fault ? PartialNorm() : own_norm();
  const std::vector<Share> shares = cohort.agree(
      fault,
      [&](Terms& terms) {
        terms.add("max_grad_norm", max_norm);
        terms.add("norm_type", options.norm_type);
      },
      {flagged ? 1.0 : 0.0, own.unit, own.sum, StatusAccess::data(replicas_).sum_of_squares});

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

void Step::update_shard() {
  const Stopwatch stopwatch(times_.update);
  const AdamWOptions& options = optimizer_.options;
  for (std::size_t index = 0; index < progress_.size(); ++index) {
    if (progress_[index] != Progress::reduced) continue;
    const Parameter& parameter = optimizer_.parameters[index];
    const std::int64_t step = ++optimizer_.steps[index];
    for (const Part& part : optimizer_.shard.parts_of(index)) {
      const Holding* held = optimizer_.shard.holding(part);
      if (held == nullptr) continue;
      update(*held, coefficients_of(parameter, options, step, clip_).from(part.first));
    }
  }
}

bool Step::apply(std::string_view what, LossScaler* scaler) {
  or_discard([&] {
    const Stopwatch stopwatch(times_.agree);
    OpenStep* const open = scaler != nullptr ? &ScalerAccess::core(*scaler).step : nullptr;
    const auto check = [&] {
      if (!check_) refuse("there is no finished step; call finish() first");
      check_same_scale(scaler);
      if (open != nullptr && !open->optimizers.contains(optimizer_.id)) {
        refuse(
            "the scaler is not in this step; give it to finish() too, and update() it after "
            "apply()");
      }
    };
    const Cohort cohort(what, optimizer_, scaler);
    const Fault fault = cohort.in_group([&] {
      agree(optimizer_.comm, what, attempt(check),
            [&](Terms& terms) { describe(terms, optimizer_.options); });
    });
    // The flag may have been raised since, by another optimizer or by the trainer.
    for (const Share& share :
         cohort.agree(fault, {}, {open != nullptr && open->found_inf ? 1.0 : 0.0})) {
      if (share[0] != 0) check_ = {true, check_->grad_norm()};
    }
  });
  return apply_as_checked();
}

bool Step::apply_as_checked() {
  const StandardFloatMode mode;
  const bool applied = !check_->found_inf();
  if (applied) {
    update_shard();
    const Stopwatch stopwatch(times_.gather);
    optimizer_.gather_weights(
        [&](std::size_t index) { return progress_[index] == Progress::reduced; });
  }
  discard();
  return applied;
}

}  // namespace mpx::detail
