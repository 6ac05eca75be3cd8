#include "mpx/adamw.hpp"

#include <algorithm>
#include <utility>

#include "reduce/arguments.hpp"
#include "step.hpp"

namespace mpx {

ShardedAdamW::ShardedAdamW(const Communicator& comm, std::vector<Parameter> parameters,
                           const AdamWOptions& options)
    : optimizer_(std::make_unique<detail::Optimizer>(comm, std::move(parameters), options)),
      step_(std::make_unique<detail::Stepper>(*optimizer_)) {}

ShardedAdamW::ShardedAdamW(ShardedAdamW&& other) noexcept = default;
ShardedAdamW& ShardedAdamW::operator=(ShardedAdamW&& other) noexcept = default;
ShardedAdamW::~ShardedAdamW() = default;

StepResult ShardedAdamW::step(LossScaler& scaler, Stream stream) {
  const GradientCheck check = step_->finish("ShardedAdamW::step", &scaler, stream);
  step_->apply_as_checked(stream);
  scaler.update();
  return {check, scaler.stats().at_floor};
}

StepResult ShardedAdamW::step(Stream stream) {
  const GradientCheck check = step_->finish("ShardedAdamW::step", nullptr, stream);
  step_->apply_as_checked(stream);
  return {check, /*at_floor=*/false};
}

void ShardedAdamW::reduce(std::span<const std::size_t> parameters, const LossScaler& scaler,
                          Stream stream) {
  step_->reduce("ShardedAdamW::reduce", parameters, &scaler, stream);
}

void ShardedAdamW::reduce(std::span<const std::size_t> parameters, Stream stream) {
  step_->reduce("ShardedAdamW::reduce", parameters, nullptr, stream);
}

GradientCheck ShardedAdamW::finish(LossScaler& scaler, Stream stream) {
  return step_->finish("ShardedAdamW::finish", &scaler, stream);
}

GradientCheck ShardedAdamW::finish(Stream stream) {
  return step_->finish("ShardedAdamW::finish", nullptr, stream);
}

bool ShardedAdamW::apply(LossScaler& scaler, Stream stream) {
  return step_->apply("ShardedAdamW::apply", &scaler, stream);
}

bool ShardedAdamW::apply(Stream stream) {
  return step_->apply("ShardedAdamW::apply", nullptr, stream);
}

void ShardedAdamW::discard() { step_->discard(); }

std::span<const Parameter> ShardedAdamW::parameters() const { return optimizer_->parameters; }

std::size_t ShardedAdamW::index_of(std::string_view name) const {
  const auto all = parameters();
  const auto found =
      std::find_if(all.begin(), all.end(), [&](const Parameter& p) { return p.name == name; });
  if (found == all.end()) detail::refuse("there is no " + detail::title(name));
  return found - all.begin();
}

void ShardedAdamW::set_gradient(std::size_t parameter, const ConstBuffer& gradient) {
  optimizer_->check_index(parameter);
  optimizer_->parameters[parameter].gradient = gradient;
}

std::int64_t ShardedAdamW::step_count(std::size_t parameter) const {
  optimizer_->check_index(parameter);
  return optimizer_->steps[parameter];
}

const AdamWOptions& ShardedAdamW::options() const { return optimizer_->options; }

void ShardedAdamW::set_options(const AdamWOptions& options) { optimizer_->set_options(options); }

void ShardedAdamW::set_lr(double lr) {
  AdamWOptions changed = options();
  changed.lr = lr;
  set_options(changed);
}

void ShardedAdamW::set_error_feedback(const ErrorFeedback& feedback) {
  step_->take_feedback(feedback);
}

void ShardedAdamW::reload_weights() {
  detail::agree(optimizer_->comm, "ShardedAdamW::reload_weights", {});
  optimizer_->take_first_ranks_weights();
}

void ShardedAdamW::gather_state(std::size_t parameter, StateKind kind, const Buffer& output) const {
  optimizer_->gather_state(parameter, kind, output);
}

AdamWMemory ShardedAdamW::memory() const {
  AdamWMemory memory = optimizer_->memory();
  memory.bookkeeping += step_->bytes();
  return memory;
}

StepTimes ShardedAdamW::times() const { return step_->times(); }

}  // namespace mpx
