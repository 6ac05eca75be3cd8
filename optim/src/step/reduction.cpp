// The part of a step that brings gradients to their owners.
#include <utility>

#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "state/access.hpp"
#include "step/step.hpp"

namespace mpx::detail {

Step::Scaling Step::scaling_of(Indices indices, const LossScaler* scaler) const {
  if (scaler == nullptr) return {};
  const OpenStep& open = ScalerAccess::core(*scaler).step;
  const Fault fault = attempt([&] {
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
  return {scaler->scale(), fault, StepGroup({}, optimizer_, scaler).is_wider()};
}

PartResiduals* Step::feedback() {
  return residuals_ && is_lossy(optimizer_.options.wire) ? &*residuals_ : nullptr;
}

void Step::check_reducible(Indices indices, float scale, Stream stream) {
  optimizer_.check_whole();
  Place place(stream, optimizer_.device);
  place.reject_capture();
  if (state_ == State::finished)
    reject("the step was finished already; call apply() or discard() after finish()");
  check_same_scale(scale);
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

void Step::reduce(std::string_view what, Indices indices, const LossScaler* scaler, Stream stream) {
  run_part(what, scaler,
           [&] { reduce_listed(what, indices, scaling_of(indices, scaler), stream); });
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
               scaling = scaling_of(indices, scaler)](const Communicator& /*comm*/) {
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

// Returns 0, unless some rank is not ready and nothing was done.
std::uint16_t Step::reduce_listed(std::string_view what, Indices indices, const Scaling& scaling,
                                  Stream stream) {
  if (state_ == State::failed) out_of_step_ ? throw OutOfStep(*failure_) : throw Error(*failure_);
  if (state_ == State::closed) clock_.restart();
  const auto describe_step = [&](Fingerprint& fingerprint) {
    describe(fingerprint, optimizer_);
    fingerprint.add("the loss scale", scaling.scale);
    fingerprint.add("the number of parameters to reduce", indices.size());
    for (const std::size_t index : indices)
      fingerprint.add("the next parameter to reduce", optimizer_.parameters[index].name);
  };
  std::uint16_t changes = 0;
  const auto plan = [&] {
    check_reducible(indices, scaling.scale, stream);
    if (scaling.fault) throw Error(*scaling.fault);
    changes = plan_.is_stale(indices) ? kGradientsChanged : 0;
    if (changes == 0) plan_.list(indices, feedback(), optimizer_.call);
    if (state_ == State::closed) status_.reset(stream);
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
    enqueue_reduction(agreement, scaling.scale, stream);
  } while (changes == kGradientsChanged);
  if (changes != 0) return changes;

  state_ = State::open;
  loss_scale_ = scaling.scale;
  for (const std::size_t index : indices) {
    progress_[index] = plan_.has_gradient(index) ? Progress::reduced : Progress::absent;
    if (feedback() == nullptr || !plan_.has_gradient(index)) continue;
    for (const Part& part : optimizer_.shard.parts_of(index))
      feedback()->note_changed(optimizer_.shard.index_of(part));
  }
  return 0;
}

void Step::enqueue_reduction(const Agreement& agreement, float scale, Stream stream) {
  if (agreement.fault || optimizer_.call.empty()) {
    // Buckets may have been reduced on other streams, and a barrier puts this one behind them.
    const bool orders = optimizer_.device != Device::cpu() && measures_shard();
    return clock_.time(&StepTimes::reduce, [&] {
      submit(optimizer_.comm, {.collective = orders ? Collective::barrier : Collective::allgather,
                               .stream = stream,
                               .agreement = &agreement});
    });
  }
  // With this many bytes of reduced gradients, a step goes through five times as many.
  constexpr std::size_t kStreamingBytes = 8 << 20;
  clock_.time(&StepTimes::reduce, stream, [&] {
    optimizer_.call.submit(optimizer_.comm,
                           {.collective = Collective::reduce_scatter,
                            .op = Op::mean,
                            .accum = optimizer_.options.accum,
                            .scale = inverse_of(scale),
                            .wire = optimizer_.options.wire,
                            .streaming = optimizer_.shard.memory().gradients >= kStreamingBytes,
                            .stream = stream,
                            .status = &status_,
                            .feedback = feedback() != nullptr ? &feedback()->state() : nullptr,
                            .agreement = &agreement});
  });
}

}  // namespace mpx::detail
