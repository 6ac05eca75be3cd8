// The part of a step that brings gradients to their owners.
#include <utility>

#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/runtime/device_status.hpp"
#include "state/access.hpp"
#include "step/step.hpp"

namespace mpx::detail {

// Once a device has moved the scale, every step takes it from there.
Step::LossScale Step::scale_of(const LossScaler* scaler, bool avoid_host) const {
  if (scaler == nullptr) return {};
  Mirrored<ScalerState>& mirror = ScalerAccess::core(*scaler).mirror;
  const bool on_device = optimizer_.device != Device::cpu() &&
                         (state_ == State::closed || is_scale_late()
                              ? avoid_host || mirror.is_changed_on(optimizer_.device)
                              : loss_scale_.on_device != nullptr);
  return on_device ? LossScale{1, &mirror, mirror.version()} : LossScale{scaler->scale()};
}

void Step::check_same_scale(const LossScale& scale) const {
  if (state_ == State::closed || is_scale_late() || loss_scale_ == scale) return;
  const std::string change = loss_scale_.on_device != nullptr
                                 ? "the scaler is not as it was"
                                 : "the loss scale is " + number_text(scale.value) + ", but was " +
                                       number_text(loss_scale_.value);
  reject(change + " when the step was opened; give every part of a step the same scaler");
}

Step::Scaling Step::scaling_of(Indices indices, const LossScaler* scaler, Stream stream,
                               bool queued) const {
  Scaling scaling = {.wider = StepGroup({}, optimizer_, scaler).is_wider()};
  scaling.fault = attempt([&] {
    scaling.captured = Place(stream, optimizer_.device).is_captured();
    scaling.scale = scale_of(scaler, queued || scaling.captured);
    if (scaler == nullptr) return;
    if (scaling.scale.on_device != nullptr) static_cast<void>(scaler->scale_on(optimizer_.device));
    const OpenStep& open = ScalerAccess::core(*scaler).step;
    if (open.optimizers.contains(optimizer_.id)) {
      reject("the scaler is still in the step before; call its update() after each finish()");
    }
    for (const std::size_t index : indices) {
      optimizer_.check_index(index);
      const Parameter& parameter = optimizer_.parameters[index];
      if (parameter.gradient.data == nullptr) continue;
      about([&] { return title(parameter.name); },
            [&] {
              check_dtype(parameter.gradient.dtype);
              open.check_still_scaled(parameter.gradient);
            });
    }
  });
  return scaling;
}

PartResiduals* Step::feedback() {
  return residuals_ && is_lossy(optimizer_.options.wire) ? &*residuals_ : nullptr;
}

void Step::check_reducible(Indices indices, const Scaling& scaling, Stream stream) {
  optimizer_.check_whole();
  Place place(stream, optimizer_.device);
  if (state_ == State::finished)
    reject("the step was finished already; call apply() or discard() after finish()");
  if (scaling.fault) throw Error(*scaling.fault);
  if (state_ == State::open && scaling.captured != captured_)
    reject("a graph must capture all parts of a step, or none");
  check_same_scale(scaling.scale);
  if (feedback() != nullptr) feedback()->check();
  std::vector<Progress> progress = progress_;
  for (const std::size_t index : indices) {
    optimizer_.check_index(index);
    const Parameter& parameter = optimizer_.parameters[index];
    about([&] { return title(parameter.name); },
          [&] {
            if (std::exchange(progress[index], Progress::reduced) != Progress::waiting)
              reject("it is reduced twice in one step");
            check_gradient(parameter, place);
          });
  }
}

void Step::make_factors(const LossScale& scale, double divisor, StatusData* to_clear,
                        Stream stream) {
  ScaleFactors* const factors = ledger().factors();
  static_cast<DeviceUpdater&>(*optimizer_.updater)
      .open({scale.on_device->enter(stream), divisor, factors, to_clear}, stream);
  scale.on_device->leave(stream, /*changed=*/false);
}

void Step::open(const LossScale& scale, Stream stream) {
  if (scale.on_device == nullptr) return status_.reset(stream);
  ledger();
  on_status(stream, [&](StatusData* status) {
    make_factors(scale, optimizer_.comm.size(), status, stream);
  });
}

void Step::list_rest(bool all) {
  rest_.clear();
  for (std::size_t index = 0; index < progress_.size(); ++index) {
    if (all || progress_[index] == Progress::waiting) rest_.push_back(index);
  }
}

void Step::reduce(std::string_view what, Indices indices, const LossScaler* scaler, Stream stream) {
  run_part(what, scaler,
           [&] { reduce_listed(what, indices, scaling_of(indices, scaler, stream), stream); });
}

Result Step::reduce_async(Indices indices, const LossScaler* scaler, Stream stream) try {
  constexpr std::string_view kWhat = "ShardedAdamW::reduce_async";
  if (optimizer_.device != Device::cpu()) {
    reduce(kWhat, indices, scaler, stream);
    return {};
  }
  for (const std::size_t index : indices) {
    if (index < in_background_.size()) in_background_[index] = true;
  }
  auto task = [this, kWhat, listed = std::vector(indices.begin(), indices.end()),
               scaling = scaling_of(indices, scaler, {})](const Communicator& /*comm*/) {
    try {
      reduce_listed(kWhat, listed, scaling, {});
    } catch (const Error& error) {
      close_unapplied();
      state_ = State::failed;
      failure_ = error;
      out_of_step_ = dynamic_cast<const OutOfStep*>(&error) != nullptr;
      throw;
    }
    return false;
  };
  background_ = defer(optimizer_.comm, std::move(task));
  background_->mark_reported();  // By finish().
  return ResultAccess::of(background_);
} catch (const std::exception&) {
  fail_collectively("ShardedAdamW::reduce_async", optimizer_.comm, comm_of(scaler));
}

Step::Rest Step::reduce_rest(const StepGroup& group, Stream stream, std::optional<bool> ready,
                             const std::function<Scaling()>& scaling) {
  std::uint16_t changes = ready.value_or(true) ? 0 : kNotReady;
  const Fault fault = group.in_optimizer([&] {
    // No reduction follows whose handshake could report who is not ready, so agree here.
    if (ready && (!*ready || state_ == State::failed)) {
      agree(optimizer_.comm,
            {.operation = group.what(), .wider = group.is_wider(), .changes = &changes});
    }
    if (changes != 0) return;
    list_rest(/*all=*/false);
    const Scaling given = scaling();
    changes = reduce_listed(group.what(), rest_, given, stream, Ends::step);
    if (changes == 0 && accumulates()) take_mean(given.scale, stream);
  });
  if (fault || changes == 0) return {fault, true};
  if (!ready)
    reject(std::string(group.what()) + ": another rank is in try_step(), and is not ready");
  return {fault, false};
}

// Returns 0, unless some rank is not ready and nothing was done.
std::uint16_t Step::reduce_listed(std::string_view what, Indices indices, const Scaling& scaling,
                                  Stream stream, Ends ends) {
  if (state_ == State::failed) out_of_step_ ? throw OutOfStep(*failure_) : throw Error(*failure_);
  if (state_ == State::closed) {
    clock_.restart(scaling.captured);
    // A lossy wire or a bf16 shard needs the smaller range of the mean, and is not promised to be
    // bit-identical across rank counts anyway.
    summed_ = ends == Ends::micro_batch && !is_lossy(optimizer_.options.wire) &&
              optimizer_.options.grad_shard == DType::fp32;
  }
  const LossScale scale = is_scale_late() ? LossScale() : scaling.scale;
  const auto describe_step = [&](Fingerprint& fingerprint) {
    describe(fingerprint, optimizer_);
    fingerprint.add("whether a graph captures the step", scaling.captured);
    fingerprint.add("whether the loss scale is on the device", scaling.scale.on_device != nullptr);
    fingerprint.add("the loss scale", scaling.scale.value);
    fingerprint.add("the number of earlier micro-batches", earlier_.count());
    fingerprint.add("the number of parameters to reduce", indices.size());
    for (const std::size_t index : indices)
      fingerprint.add("the next parameter to reduce", optimizer_.parameters[index].name);
  };
  std::uint16_t changes = 0;
  const auto plan = [&] {
    if (sealed_ && state_ == State::open && ends != Ends::step && !scaling.fault)
      next_micro_batch(stream);
    check_reducible(indices, scaling, stream);
    changes = plan_.is_stale(indices) ? kGradientsChanged : 0;
    if (changes == 0) plan_.list(indices, feedback(), optimizer_.call);
    if (state_ == State::closed) open(scale, stream);
  };
  Agreement agreement{.operation = what, .describe = describe_step, .wider = scaling.wider};
  do {
    clock_.time(&StepTimes::reduce, [&] {
      agreement.changes = nullptr;
      if (std::exchange(changes, 0) != 0) plan_.renew(indices, agreement);
      optimizer_.call.clear();
      agreement.fault = attempt(plan);
    });
    agreement.changes = &changes;
    enqueue_reduction(agreement, scale, stream);
  } while (changes == kGradientsChanged);
  if (changes != 0) return changes;

  state_ = State::open;
  loss_scale_ = scale;
  captured_ = scaling.captured;
  for (const std::size_t index : indices) {
    progress_[index] = plan_.has_gradient(index) ? Progress::reduced : Progress::absent;
    if (feedback() == nullptr || !plan_.has_gradient(index)) continue;
    for (const Part& part : optimizer_.shard.parts_of(index))
      feedback()->note_changed(optimizer_.shard.index_of(part));
  }
  return 0;
}

void Step::enqueue_reduction(const Agreement& agreement, const LossScale& scale, Stream stream) {
  if (agreement.fault || optimizer_.call.empty()) {
    // Buckets may have been reduced on other streams, and a barrier puts this one behind them.
    const bool orders = optimizer_.device != Device::cpu() && measures_shard();
    return clock_.time(&StepTimes::reduce, [&] {
      submit(optimizer_.comm, {.collective = orders ? Collective::barrier : Collective::allgather,
                               .stream = stream,
                               .agreement = &agreement});
    });
  }
  // A step touches about five times as many bytes as its reduced gradients.
  constexpr std::size_t kStreamingBytes = 8 << 20;
  clock_.time(&StepTimes::reduce, stream, [&] {
    optimizer_.call.submit(optimizer_.comm,
                           {.collective = Collective::reduce_scatter,
                            .op = summed_ ? Op::sum : Op::mean,
                            .accum = optimizer_.options.accum,
                            .scale = inverse_of(scale.value),
                            .wire = optimizer_.options.wire,
                            .streaming = optimizer_.shard.memory().gradients >= kStreamingBytes,
                            .scale_at = scale.on_device != nullptr ? ledger_->factors() : nullptr,
                            .stream = stream,
                            .status = &status_,
                            .feedback = feedback() != nullptr ? &feedback()->state() : nullptr,
                            .agreement = &agreement});
  });
}

}  // namespace mpx::detail
