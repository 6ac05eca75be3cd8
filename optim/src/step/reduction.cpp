// The part of a step that brings gradients to their owners.
#include <algorithm>
#include <utility>

#include "comm/deferred.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "scaler/scaler_core.hpp"
#include "state/access.hpp"
#include "step/step.hpp"

namespace mpx::detail {
namespace {

// With this many bytes of reduced gradients, a step goes through five times as many.
constexpr std::size_t kStreamingBytes = std::size_t{8} << 20;

}  // namespace

Step::Scaling Step::scaling_of(std::span<const std::size_t> indices,
                               const LossScaler* scaler) const {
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
  return {scaler->scale(), fault};
}

void Step::check_reducible(std::span<const std::size_t> indices, float scale, Stream stream) {
  optimizer_.check_whole();
  Place place(stream, optimizer_.device);
  place.reject_capture();
  if (check_) reject("the step was finished already; call apply() or discard() after finish()");
  check_same_scale(scale);
  if (feeds_back()) residuals_->check();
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
        attempt([&] { zeros = optimizer_.kernels().allocate(kZeros * sizeof(float)); }));
  zeros_ = std::move(zeros);
}

void Step::add_gradient(std::size_t parameter, const Presence& presence) {
  const ConstBuffer& gradient = optimizer_.parameters[parameter].gradient;

  const ConstBuffer zeros{zeros_.get(), kZeros, static_cast<DType>(presence.highest - 1),
                          optimizer_.device.memory()};
  for (const Part& part : optimizer_.shard.parts_of(parameter)) {
    const Holding* held = optimizer_.shard.holding(part);
    if (feeds_back()) fed_.push_back(&part - optimizer_.shard.parts().data());
    // All ranks cut a part alike, so that those without a gradient need only so many zeros.
    const std::size_t piece = presence.lacking != 0 ? kZeros : part.count;
    for (std::size_t first = 0; first < part.count; first += piece) {
      const std::size_t count = std::min(piece, part.count - first);
      optimizer_.call.add(gradient.data != nullptr ? slice(gradient, part.first + first, count)
                                                   : slice(zeros, 0, count),
                          held != nullptr ? slice(held->gradients(), first, count) : Buffer(),
                          part.owner);
      if (feeds_back()) optimizer_.call.place_residuals(residuals_->start_of(fed_.back()) + first);
    }
  }
}

void Step::reduce(std::string_view what, std::span<const std::size_t> indices,
                  const LossScaler* scaler, Stream stream) {
  run_part(what, scaler,
           [&] { reduce_listed(what, indices, scaling_of(indices, scaler), stream); });
}

Result Step::reduce_async(std::span<const std::size_t> indices, const LossScaler* scaler,
                          Stream stream) try {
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
      failure_ = error;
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

void Step::reduce_listed(std::string_view what, std::span<const std::size_t> indices,
                         const Scaling& scaling, Stream stream) {
  if (failure_) throw Error(*failure_);
  if (!loss_scale_) clock_.restart();
  clock_.time(&StepTimes::reduce, [&] {
    const Fault fault = attempt([&] { check_reducible(indices, scaling.scale, stream); });
    agree(optimizer_.comm, what, fault ? fault : scaling.fault, [&](Terms& terms) {
      describe(terms, optimizer_.options);
      describe_edits(terms, optimizer_);
      terms.add("the loss scale", scaling.scale);
      terms.add("the number of parameters to reduce", static_cast<double>(indices.size()));
      for (const std::size_t index : indices)
        terms.add("the next parameter to reduce", optimizer_.parameters[index].name);
    });
    share_presence(what, indices);
  });
  if (!loss_scale_) {
    counted_.reset(stream);
    replicas_.reset(stream);
  }
  clock_.time(&StepTimes::reduce, stream,
              [&] { submit_gradients(indices, scaling.scale, stream); });
  loss_scale_ = scaling.scale;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    progress_[indices[i]] = presence_[i].highest != 0 ? Progress::reduced : Progress::absent;
  }
}

void Step::submit_gradients(std::span<const std::size_t> indices, float scale, Stream stream) {
  for (const bool in_norm : {true, false}) {
    optimizer_.call.clear();
    fed_.clear();
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (presence_[i].highest != 0 && optimizer_.parameters[indices[i]].in_norm == in_norm)
        add_gradient(indices[i], presence_[i]);
    }
    if (optimizer_.call.empty()) continue;
    Status* const status = in_norm ? &counted_ : &replicas_;
    optimizer_.call.submit(optimizer_.comm,
                           {.collective = Collective::reduce_scatter,
                            .op = Op::mean,
                            .accum = optimizer_.options.accum,
                            .scale = inverse_of(scale),
                            .wire = optimizer_.options.wire,
                            .sum_squares = true,
                            .streaming = optimizer_.shard.memory().gradients >= kStreamingBytes,
                            .stream = stream,
                            .status = status,
                            .feedback = feeds_back() ? &residuals_->state() : nullptr});
    if (feeds_back()) residuals_->note_changed(fed_);
    latest_ = status;
  }
}

}  // namespace mpx::detail
