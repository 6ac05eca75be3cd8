#include "mpx/loss_scaler.hpp"

#include <cmath>
#include <utility>

#include "comm/feedback_state.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/runtime/place.hpp"
#include "scaler/scaler_core.hpp"

namespace mpx {
namespace {

using detail::agree;
using detail::attempt;
using detail::Findings;
using detail::reject;
using detail::ScalerCore;
using detail::ScalerState;
using detail::StandardFloatMode;

ScalerState agreed_start(const Communicator& comm, const LossScalerOptions& options) {
  const StandardFloatMode mode;
  ScalerState state;
  const detail::Fault fault = attempt([&] {
    detail::check_options(options);
    const bool bounded =
        options.init_scale >= options.min_scale && options.init_scale <= options.max_scale;
    detail::check_value(bounded || options.mode != ScalerMode::dynamic, "init_scale",
                        options.init_scale,
                        "from min_scale, " + detail::number_text(options.min_scale) +
                            ", to max_scale, " + detail::number_text(options.max_scale));
    state = ScalerState::start(options);
    state.published = state.current_scale();
  });
  agree(comm, {"LossScaler", fault,
               [&](detail::Fingerprint& fingerprint) { state.describe(fingerprint); }});
  return state;
}

// It does not depend on a dynamic scale's value, so that a mistake fails at once or never.
bool is_scaling(const ScalerState& state) {
  return state.options.mode == ScalerMode::dynamic || state.current_scale() != 1;
}

void check_still_scaled(const ScalerCore& core, ConstBufferList gradients) {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    detail::about_buffer(i, [&] {
      detail::check_buffer(gradients[i], "input");
      core.step.check_still_scaled(gradients[i]);
    });
  }
}

// A skipped step can undo only its latest call.
void check_first_use(const ScalerCore& core, const ErrorFeedback& feedback) {
  for (const auto& [used, stream] : core.step.feedbacks) {
    if (&detail::FeedbackAccess::state(used) == &detail::FeedbackAccess::state(feedback))
      reject("the feedback has served a call in this step already; give each call its own");
  }
}

void note_unscaled(ScalerCore& core, BufferList outputs) {
  if (!is_scaling(core.state())) return;
  for (const Buffer& output : outputs) core.step.note_unscaled(output);
}

// fp8 gradients carry the loss scale, so their amaxes move with it.
void follow_scale(ScalerCore& core, float old_scale) {
  detail::ScalerAccess::state(core.fp8).scale_gradients(double{core.state().current_scale()} /
                                                        old_scale);
}

void check_unscaled_types(const ScalerState& state, BufferList outputs) {
  if (!is_scaling(state)) return;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const DType dtype = outputs[i].dtype;
    if (dtype == DType::fp32 || dtype == DType::bf16) continue;
    reject("buffer " + std::to_string(i) + ": unscaling into " + std::string(to_string(dtype)) +
           " would flush small gradients to zero; give it an fp32 output, or reduce it with "
           "keep_scaled");
  }
}

// The collective part of LossScaler::allreduce, which needs nothing of the scaler's.
struct Unscaling {
  Result run(const Communicator& comm, ConstBufferList gradients, BufferList outputs) {
    if (feedback && !fault) feedback->set_loss_scale(given.keep_scaled ? scale : 1);
    const detail::Agreement agreement{"LossScaler::allreduce", fault};
    return submit(
        comm,
        detail::Request{.collective = detail::Collective::allreduce,
                        .inputs = gradients,
                        .outputs = outputs,
                        .op = given.op,
                        .accum = given.accum,
                        .scale = given.keep_scaled ? 1 : detail::inverse_of(scale),
                        .wire = given.wire,
                        .stream = given.stream,
                        .feedback = feedback ? &detail::FeedbackAccess::state(*feedback) : nullptr,
                        .agreement = &agreement});
  }

  UnscaleOptions given;
  std::optional<ErrorFeedback> feedback;
  float scale;
  detail::Fault fault;
};

// Collective. Merges all ranks' findings into the step. `more` counts only if the call succeeds.
Findings share_step(ScalerCore& core, std::string_view what, const detail::Fault& fault = {},
                    Findings more = {}) try {
  more.merge(core.findings());
  const auto describe = [&](detail::Fingerprint& into) { core.describe_progress(into); };
  for (const Findings& other : agree(core.comm, {what, fault, describe}, more)) more.merge(other);
  core.step.settle(more);
  return more;
} catch (const std::exception&) {
  detail::fail_collectively(what, core.comm);
}

Findings share_finished_step(ScalerCore& core, std::string_view what) {
  const Findings findings = share_step(core, what);
  if (findings.checked) return findings;
  reject(std::string(what) +
         ": no gradient was checked in this step; call allreduce(), unscale() or record() first. "
         "step(), on the scaler or on the optimizer, includes the update");
}

float record_norm(ScalerCore& core, float norm) {
  core.step.record(!std::isfinite(norm));
  core.step.grad_norm = norm;
  return norm;
}

}  // namespace

ScalerCore::ScalerCore(const Communicator& ranks, const LossScalerOptions& options)
    : comm(ranks), mirror({agreed_start(comm, options)}), fp8(comm, options.fp8) {}

Findings ScalerCore::findings() {
  return {step.checked, step.found_inf(), ScalerAccess::state(fp8).has_news()};
}

detail::ScalerSnapshot ScalerCore::snapshot() const { return {state(), ScalerAccess::state(fp8)}; }

void ScalerCore::restore(ScalerSnapshot&& snapshot) {
  change_state([&](ScalerState& state) { state = snapshot.state; });
  updates = snapshot.state.steps;
  ScalerAccess::state(fp8) = std::move(snapshot.fp8);
  step = {};
}

LossScaler::LossScaler(const Communicator& comm, const LossScalerOptions& options) try
    : core_(std::make_unique<ScalerCore>(comm, options)) {
} catch (const std::exception&) {
  detail::fail_collectively("LossScaler", comm);
}

LossScaler::LossScaler(LossScaler&& other) noexcept = default;
LossScaler& LossScaler::operator=(LossScaler&& other) noexcept = default;
LossScaler::~LossScaler() = default;

float LossScaler::scale() const { return core_->state().current_scale(); }

const float* LossScaler::scale_on(const Device& device) const {
  if (device.memory() == Memory::device && device.index == Device::kAutomatic)
    reject("LossScaler::scale_on: the device needs an index; pass the communicator's device()");
  const ScalerState* state = nullptr;
  detail::about([] { return std::string("the scaler"); },
                [&] { state = core_->mirror.place(device); });
  return &state->published;
}

float LossScaler::inverse_scale() const {
  return detail::reduction_factor(Op::sum, detail::inverse_of(scale()), 1);
}

const LossScalerOptions& LossScaler::options() const { return core_->options(); }

ScalerStats LossScaler::stats() const { return core_->state().stats(); }

Fp8Scaler& LossScaler::fp8() { return core_->fp8; }

const Fp8Scaler& LossScaler::fp8() const { return core_->fp8; }

void LossScaler::set_mode(ScalerMode mode) try {
  const detail::Fault fault = attempt([&] {
    to_string(mode);
    if (core_->step.checked && mode != options().mode) {
      reject("a step is under way, and its gradients carry the old scale; update() first");
    }
  });
  agree(core_->comm, {"LossScaler::set_mode", fault,
                      [&](detail::Fingerprint& fingerprint) { fingerprint.add("mode", mode); }});
  const StandardFloatMode float_mode;
  const float old_scale = scale();
  core_->change_state([&](ScalerState& state) { state.options.mode = mode; });
  follow_scale(*core_, old_scale);
} catch (const std::exception&) {
  detail::fail_collectively("LossScaler::set_mode", core_->comm);
}

void LossScaler::reset() try {
  const StandardFloatMode mode;
  agree(core_->comm, {"LossScaler::reset"});
  core_->restore({ScalerState::start(options()), {options().fp8}});
} catch (const std::exception&) {
  detail::fail_collectively("LossScaler::reset", core_->comm);
}

Result LossScaler::allreduce(ConstBufferList gradients, BufferList outputs,
                             const UnscaleOptions& options) try {
  const Communicator& comm = options.comm ? *options.comm : core_->comm;
  const bool on_device = detail::memory_of(gradients, outputs) == Memory::device;
  const detail::Fault fault = attempt([&] {
    if (options.op != Op::sum && options.op != Op::mean)
      reject("gradients take the sum or the mean");
    if (on_device) detail::Place(options.stream, comm.device()).reject_capture();
    if (!options.keep_scaled) check_unscaled_types(core_->state(), outputs);
    if (!options.keep_scaled && !options.refilled) check_still_scaled(*core_, gradients);
    if (options.feedback != nullptr) check_first_use(*core_, *options.feedback);
  });
  Unscaling unscaling{options, {}, scale(), fault};
  unscaling.given.comm.reset();  // A deferred task must not hold it.
  if (options.feedback != nullptr) unscaling.feedback = *options.feedback;
  Result result;
  if (options.async && !on_device) {
    result = detail::ResultAccess::of(detail::defer(
        comm, [unscaling, from = detail::copy_of(gradients),
               to = std::vector(outputs.begin(), outputs.end())](const Communicator& own) mutable {
          return unscaling.run(own, from, to).found_inf();
        }));
  } else {
    result = unscaling.run(comm, gradients, outputs);
  }
  core_->step.record(result);
  if (fault) return result;
  if (options.feedback != nullptr)
    core_->step.feedbacks.emplace_back(*options.feedback, options.stream);
  if (!options.keep_scaled) note_unscaled(*core_, outputs);
  return result;
} catch (const std::exception&) {
  detail::fail_collectively("LossScaler::allreduce", options.comm ? *options.comm : core_->comm);
}

Result LossScaler::unscale(ConstBufferList gradients, BufferList outputs, Stream stream) try {
  const float factor = inverse_scale();
  detail::Place place(stream);
  const auto run = [&](bool write) {
    detail::LocalCall call(place);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const detail::Source source = detail::source_of(gradients[i]);
      call.kernels().reduce({.sources = {&source, 1},
                             .factor = factor,
                             .out = outputs[i].dtype,
                             .sinks = {write ? outputs[i].data : nullptr},
                             .count = outputs[i].count,
                             .status = call.status()},
                            stream);
    }
    return call.finish();
  };
  bool own = false;
  const detail::Fault fault = attempt([&] {
    detail::check_pairs(gradients, outputs, place);
    place.reject_capture();
    check_unscaled_types(core_->state(), outputs);
    check_still_scaled(*core_, gradients);
    own = run(/*write=*/false).found_inf();
  });
  const bool found_inf = share_step(*core_, "LossScaler::unscale", fault, {true, own}).found_inf;
  note_unscaled(*core_, outputs);
  return found_inf ? Result(true) : run(/*write=*/true);
} catch (const std::exception&) {
  detail::fail_collectively("LossScaler::unscale", core_->comm);
}

float LossScaler::grad_norm(ConstBufferList gradients, const NormOptions& options) {
  return record_norm(*core_, mpx::grad_norm(core_->comm, gradients, options));
}

float LossScaler::clip_grad_norm(BufferList gradients, double max_norm,
                                 const NormOptions& options) {
  return record_norm(*core_, mpx::clip_grad_norm(core_->comm, gradients, max_norm, options));
}

void LossScaler::record(bool found_inf) { core_->step.record(found_inf); }

bool LossScaler::found_inf() { return share_step(*core_, "LossScaler::found_inf").found_inf; }

bool LossScaler::update() {
  core_->step.agreed.reset();
  return update_as_agreed();
}

bool LossScaler::update_as_agreed() try {
  const StandardFloatMode mode;
  const std::optional<Findings> agreed = core_->step.agreed;
  const Findings findings =
      agreed && agreed->checked ? *agreed : share_finished_step(*core_, "LossScaler::update");
  for (auto& [feedback, stream] : core_->step.feedbacks) {
    if (findings.found_inf) feedback.undo(stream);
  }
  if (findings.fp8_news) core_->fp8.update();
  const float old_scale = scale();
  const float norm = std::exchange(core_->step, {}).grad_norm.value_or(-1);
  core_->change_state([&](ScalerState& state) { state.end_step(findings.found_inf, norm); });
  ++core_->updates;
  follow_scale(*core_, old_scale);

  if (const ScalerState& state = core_->state(); state.has_diverged()) {
    throw Error(
        ErrorCode::diverged,
        "LossScaler::update: " + std::to_string(state.consecutive_skips) +
            " steps in a row had inf or NaN, and max_consecutive_skips is " +
            std::to_string(state.options.max_consecutive_skips) + "; the scale is " +
            detail::number_text(scale()) +
            (state.at_floor ? ", which is its floor, so look for the cause in the model or the data"
                            : ""));
  }
  return !findings.found_inf;
} catch (const std::exception&) {
  detail::fail_collectively("LossScaler::update", core_->comm);
}

bool LossScaler::step(const std::function<void()>& apply) {
  if (!share_finished_step(*core_, "LossScaler::step").found_inf && apply) apply();
  return update();
}

}  // namespace mpx
