#include "mpx/adamw.hpp"

#include <utility>

#include "reduce/arguments.hpp"
#include "state/access.hpp"
#include "step/step.hpp"

namespace mpx {

using detail::OptimizerAccess;

ShardedAdamW::ShardedAdamW(const Communicator& comm, std::vector<Parameter> parameters,
                           const AdamWOptions& options) try
    : optimizer_(std::make_unique<detail::Optimizer>(comm, std::move(parameters), options)),
      step_(std::make_unique<detail::Step>(*optimizer_)) {
  // Last, so that no rank fails alone after it.
  optimizer_->take_first_ranks_weights();
} catch (const std::exception&) {
  detail::fail_collectively("ShardedAdamW", comm);
}

ShardedAdamW::ShardedAdamW(ShardedAdamW&& other) noexcept = default;
ShardedAdamW::~ShardedAdamW() = default;

ShardedAdamW& ShardedAdamW::operator=(ShardedAdamW&& other) noexcept {
  step_ = std::move(other.step_);  // First, since the old one waits for work on its optimizer.
  optimizer_ = std::move(other.optimizer_);
  return *this;
}

detail::Optimizer& detail::OptimizerAccess::optimizer(const ShardedAdamW& adam) {
  adam.optimizer_->comm.drain();
  return *adam.optimizer_;
}

StepResult ShardedAdamW::step(LossScaler& scaler, Stream stream) {
  const GradientCheck check = *step_->run(&scaler, stream, std::nullopt);
  scaler.update_as_agreed();
  return {check, scaler.stats().at_floor};
}

StepResult ShardedAdamW::step(Stream stream) {
  return {*step_->run(nullptr, stream, std::nullopt), /*at_floor=*/false};
}

std::optional<GradientCheck> ShardedAdamW::try_step(bool ready, LossScaler* scaler, Stream stream) {
  return step_->run(scaler, stream, ready);
}

QueuedStep ShardedAdamW::queue_step(LossScaler& scaler, const QueueOptions& options) {
  return *step_->queue(&scaler, options, std::nullopt);
}

QueuedStep ShardedAdamW::queue_step(const QueueOptions& options) {
  return *step_->queue(nullptr, options, std::nullopt);
}

std::optional<QueuedStep> ShardedAdamW::try_queue_step(bool ready, LossScaler* scaler,
                                                       const QueueOptions& options) {
  return step_->queue(scaler, options, ready);
}

void ShardedAdamW::reduce(std::span<const std::size_t> parameters, const LossScaler& scaler,
                          Stream stream) {
  step_->reduce("ShardedAdamW::reduce", parameters, &scaler, stream);
}

void ShardedAdamW::reduce(std::span<const std::size_t> parameters, Stream stream) {
  step_->reduce("ShardedAdamW::reduce", parameters, nullptr, stream);
}

GradientTransfer ShardedAdamW::reduce_async(std::span<const std::size_t> parameters,
                                            const LossScaler& scaler, Stream stream) {
  return GradientTransfer(step_->reduce_async(parameters, &scaler, stream));
}

GradientTransfer ShardedAdamW::reduce_async(std::span<const std::size_t> parameters,
                                            Stream stream) {
  return GradientTransfer(step_->reduce_async(parameters, nullptr, stream));
}

void ShardedAdamW::accumulate(Stream stream) { step_->accumulate(stream); }

GradientCheck ShardedAdamW::finish(LossScaler& scaler, Stream stream) {
  return *step_->finish("ShardedAdamW::finish", &scaler, stream);
}

GradientCheck ShardedAdamW::finish(Stream stream) {
  return *step_->finish("ShardedAdamW::finish", nullptr, stream);
}

std::optional<GradientCheck> ShardedAdamW::try_finish(bool ready, LossScaler* scaler,
                                                      Stream stream) {
  return step_->finish("ShardedAdamW::finish", scaler, stream, ready);
}

bool ShardedAdamW::apply(LossScaler& scaler, Stream stream) {
  return step_->apply(&scaler, stream);
}

bool ShardedAdamW::apply(Stream stream) { return step_->apply(nullptr, stream); }

void ShardedAdamW::discard() { step_->discard(); }

std::span<const Parameter> ShardedAdamW::parameters() const { return optimizer_->parameters; }

std::size_t ShardedAdamW::index_of(std::string_view name) const {
  return optimizer_->index_of(name);
}

void ShardedAdamW::set_gradient(std::size_t parameter, const ConstBuffer& gradient) {
  optimizer_->check_index(parameter);
  step_->wait_for(parameter);
  optimizer_->parameters[parameter].gradient = gradient;
}

std::int64_t ShardedAdamW::step_count(std::size_t parameter) const {
  optimizer_->check_index(parameter);
  return optimizer_->steps.read()[parameter];
}

const AdamWOptions& ShardedAdamW::options() const { return optimizer_->options; }

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the optimizer.
void ShardedAdamW::set_options(const AdamWOptions& options) {
  OptimizerAccess::optimizer(*this).set_options(options);
}

void ShardedAdamW::set_lr(double lr) {
  AdamWOptions changed = options();
  changed.lr = lr;
  set_options(changed);
}

void ShardedAdamW::set_error_feedback(const ErrorFeedback& feedback) try {
  step_->take_feedback(feedback);
} catch (const std::exception&) {
  detail::fail_collectively("ShardedAdamW::set_error_feedback", optimizer_->comm);
}

void ShardedAdamW::compare_weights(Stream stream) const try {
  optimizer_->compare_weights({"ShardedAdamW::compare_weights"}, stream);
} catch (const std::exception&) {
  detail::fail_collectively("ShardedAdamW::compare_weights", optimizer_->comm);
}

void ShardedAdamW::reload_weights() try {
  detail::agree(optimizer_->comm, {"ShardedAdamW::reload_weights"});
  optimizer_->take_first_ranks_weights();
} catch (const std::exception&) {
  detail::fail_collectively("ShardedAdamW::reload_weights", optimizer_->comm);
}

void ShardedAdamW::gather_state(std::size_t parameter, StateKind kind, const Buffer& output) const
    try {
  detail::gather_state(OptimizerAccess::optimizer(*this), parameter, kind, output);
} catch (const std::exception&) {
  detail::fail_collectively("ShardedAdamW::gather_state", optimizer_->comm);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the optimizer.
void ShardedAdamW::set_state(std::size_t parameter, StateKind kind, const ConstBuffer& values) {
  detail::set_state(OptimizerAccess::optimizer(*this), parameter, kind, values);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the optimizer.
void ShardedAdamW::set_step_count(std::size_t parameter, std::int64_t steps) {
  detail::set_step_count(OptimizerAccess::optimizer(*this), parameter, steps);
}

AdamWMemory ShardedAdamW::memory() const {
  AdamWMemory memory = OptimizerAccess::optimizer(*this).memory();
  memory.gradients += step_->partial_sum_bytes();
  memory.bookkeeping += step_->bytes();
  return memory;
}

StepTimes ShardedAdamW::times() const {
  optimizer_->comm.drain();
  return step_->times();
}

}  // namespace mpx
