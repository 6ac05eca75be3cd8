// A step of several micro-batches.
#include "reduce/float_mode.hpp"
#include "reduce/runtime/device_status.hpp"
#include "step/step.hpp"

namespace mpx::detail {

void Step::accumulate(Stream stream) {
  constexpr std::string_view kWhat = "ShardedAdamW::accumulate";
  const StandardFloatMode mode;
  run_part(kWhat, nullptr, [&] {
    list_rest(/*all=*/sealed_);
    Scaling scaling = scaling_of(rest_, nullptr, stream);
    if (state_ != State::closed) scaling.scale = loss_scale_;
    if (!scaling.fault && feedback() != nullptr) {
      scaling.fault = Error(
          ErrorCode::invalid_argument,
          "error feedback takes one micro-batch per step, whose loss scale is known as it is sent");
    }
    reduce_listed(kWhat, rest_, scaling, stream, Ends::micro_batch);
    sealed_ = true;
  });
}

// Calls work(status), whose kernels then come after the step's reductions on any stream.
void Step::on_status(Stream stream, const std::function<void(StatusData*)>& work) {
  if (optimizer_.device == Device::cpu()) {
    StatusData found;
    work(&found);
    return StatusAccess::add(status_, found);
  }
  DeviceKernels& kernels = device_kernels_on(optimizer_.device.index);
  DeviceStatus& status = *StatusAccess::on_device(status_);
  work(status.enter(kernels, stream));
  kernels.flush();
  status.leave(kernels, stream);
}

std::vector<bool> Step::reduced() const {
  std::vector<bool> flags(progress_.size());
  for (std::size_t i = 0; i < flags.size(); ++i) flags[i] = progress_[i] == Progress::reduced;
  return flags;
}

void Step::next_micro_batch(Stream stream) {
  on_status(stream, [&](StatusData* status) { earlier_.push(reduced(), status, stream); });
  progress_.assign(progress_.size(), Progress::waiting);
  sealed_ = false;
}

void Step::take_mean(const LossScale& scale, Stream stream) {
  const double divisor =
      static_cast<double>(earlier_.count() + 1) * (summed_ ? optimizer_.comm.size() : 1);
  const LossScale late = is_scale_late() ? scale : LossScale();
  loss_scale_ = scale;
  Multiplier factor = static_cast<float>(inverse_of(late.value) / divisor);
  on_status(stream, [&](StatusData* status) {
    if (late.on_device != nullptr) {
      make_factors(late, divisor, nullptr, stream);
      factor = &ledger_->factors()->of_sums;
    }
    const std::vector any = earlier_.fold(reduced(), factor, status, stream);
    for (std::size_t i = 0; i < any.size(); ++i)
      progress_[i] = any[i] ? Progress::reduced : Progress::absent;
  });
}

bool Step::has_exact_norm() const {
  const double norm_type = optimizer_.options.norm_type;
  return accumulates() && (norm_type == 1 || norm_type == 2);
}

void Step::add_exact_norm(ExactSum* sum, Stream stream) {
  for (const Holding* const held : own_parts(/*in_norm=*/true))
    optimizer_.updater->add_powers(*held, optimizer_.options.norm_type == 2, sum, stream);
  optimizer_.updater->flush();
}

}  // namespace mpx::detail
