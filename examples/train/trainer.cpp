#include "trainer.hpp"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <map>
#include <numbers>

namespace train {
namespace {

using mpx::TensorRole;

mpx::Buffer buffer_of(Matrix& matrix) { return {matrix.values.data(), matrix.values.size()}; }

mpx::LossScalerOptions scaler_options(const Flags& flags) {
  mpx::LossScalerOptions options;
  options.mode = flags.policy.scaler_mode;
  options.init_scale = flags.init_scale;
  options.max_scale = std::max(options.max_scale, flags.init_scale);
  options.growth_interval = 500;
  options.max_consecutive_skips = 200;
  return options;
}

mpx::AdamWOptions adam_options(const Flags& flags) {
  mpx::AdamWOptions options;
  options.weight_decay = 0.1;
  options.groups["no_decay"].weight_decay = 0;
  options.max_grad_norm = 1;
  options.accum = flags.policy.accum;
  options.wire = flags.wire;
  options.state = flags.state;
  options.master = flags.master;
  options.grad_shard = flags.grad_shard;
  options.seed = flags.seed;
  return options;
}

// Residuals are valid for one layout of hosts, which their name encodes. On another layout they
// start from zero.
std::string feedback_name(const mpx::Communicator& comm) {
  std::string name = "feedback " + std::string(mpx::to_string(comm.algorithm()));
  std::map<std::string, std::size_t> hosts;
  for (int rank = 0; rank < comm.size(); ++rank)
    name.append(" ").append(
        std::to_string(hosts.emplace(comm.host(rank), hosts.size()).first->second));
  return name;
}

// A short warm-up, and then a cosine down to zero.
double schedule(int step, int steps) {
  const double progress = static_cast<double>(step) / steps;
  return std::min(1.0, (step + 1) / (0.05 * steps)) * (1 + std::cos(std::numbers::pi * progress)) /
         2;
}

}  // namespace

Trainer::Trainer(const mpx::Communicator& comm, const Flags& flags, const Text& text)
    : comm_(comm),
      flags_(flags),
      text_(text),
      model_(text.vocabulary(), flags.seed),
      scaler_(comm, scaler_options(flags)),
      adam_(comm, make_parameters(), adam_options(flags)) {
  if (flags.micro_batches.value_or(0) % comm.size() != 0)
    throw mpx::Error(mpx::ErrorCode::invalid_argument,
                     "--micro-batches must be a multiple of the ranks");
  if (flags.error_feedback) adam_.set_error_feedback(feedback_);
}

std::vector<mpx::Parameter> Trainer::make_parameters() {
  std::vector<mpx::Parameter> parameters;
  for (Tensor& tensor : model_.tensors()) {
    const std::size_t count = tensor.value.values.size();
    const mpx::Buffer weights = weights_.emplace_back(count, flags_.policy.parameter).buffer();
    mpx::convert(buffer_of(tensor.value), weights);
    parameters.push_back(
        {.name = tensor.name,
         .value = weights,
         .gradient = gradients_.emplace_back(count, flags_.policy.gradient).buffer(),
         .group = tensor.name.ends_with(".weight") ? "" : "no_decay"});
  }
  return parameters;
}

// Returns the output, with the multiplier that an fp8 tensor needs.
mpx::ConstBuffer Trainer::narrow(const std::string& name, TensorRole role, Matrix& values,
                                 const mpx::Buffer& output) {
  if (mpx::size_of(output.dtype) > 1) {
    mpx::convert(buffer_of(values), output);
    return output;
  }
  scaler_.fp8().cast(name, role, buffer_of(values), output);
  return output.times(scaler_.fp8().inverse_scale(name));
}

void Trainer::widen_weights() {
  for (std::size_t i = 0; i < weights_.size(); ++i)
    mpx::convert(weights_[i].buffer(), buffer_of(model_.tensors()[i].value));
}

// Sets the gradients of one of the batch's equal pieces. Returns the sum of its losses.
double Trainer::backward(int piece, int pieces) {
  const Rounding round = [&](const std::string& name, TensorRole role, Matrix& operand) {
    const mpx::PrecisionPolicy& policy = flags_.policy;
    Storage rounded(operand.values.size(),
                    role == TensorRole::forward ? policy.dtype_for("linear") : policy.gradient);
    mpx::convert(narrow(name, role, operand, rounded.buffer()), buffer_of(operand));
  };
  const std::vector<Sample> samples = text_.batch(flags_.seed, step_, flags_.batch, piece, pieces);
  const double loss = model_.forward(samples, round);

  // The optimizer takes the mean over the pieces, which makes this the mean over all samples.
  const float share = static_cast<float>(pieces) / static_cast<float>(flags_.batch);
  model_.backward(samples, share * scaler_.scale(), round);
  for (std::size_t i = 0; i < gradients_.size(); ++i) {
    Tensor& tensor = model_.tensors()[i];
    adam_.set_gradient(i, narrow(tensor.name + ".grad", TensorRole::gradient, tensor.gradient,
                                 gradients_[i].buffer()));
  }
  return loss;
}

// Returns the sum of this rank's losses.
double Trainer::train_step() {
  widen_weights();
  double loss = 0;
  const int pieces = flags_.micro_batches.value_or(comm_.size());
  for (int piece = comm_.rank(); piece < pieces; piece += comm_.size()) {
    loss += backward(piece, pieces);
    if (flags_.micro_batches) adam_.accumulate();
  }
  adam_.set_lr(flags_.lr * schedule(step_, flags_.steps));
  grad_norm_ = adam_.step(scaler_).grad_norm();
  ++step_;
  return loss;
}

double Trainer::mean_over_ranks(double sum, std::size_t count) {
  std::array<float, 2> totals = {static_cast<float>(sum), static_cast<float>(count)};
  comm_.allreduce(mpx::Buffer{totals.data(), totals.size()});
  return totals[0] / totals[1];
}

double Trainer::held_out_loss() {
  const std::vector<Sample> samples = text_.held_out(comm_.rank(), comm_.size());
  widen_weights();
  return mean_over_ranks(model_.forward(samples, [](auto&&... /*stays in fp32*/) {}),
                         samples.size());
}

// The samples depend only on the step, so no other position in the data needs saving.
std::vector<mpx::NamedBuffer> Trainer::own_state(bool with_feedback) {
  std::vector<mpx::NamedBuffer> state = {{"step", {&step_, 1, mpx::DType::int32}}};
  if (with_feedback) state.push_back({feedback_name(comm_), feedback_.state(), /*per_rank=*/true});
  return state;
}

void Trainer::save() {
  mpx::save_checkpoint(flags_.checkpoint, adam_, scaler_, own_state(flags_.error_feedback));
}

void Trainer::resume() {
  if (flags_.checkpoint.empty()) return;
  const std::optional<mpx::CheckpointInfo> saved =
      mpx::inspect_checkpoint(flags_.checkpoint, comm_);
  if (!saved) return save();  // So that an unwritable folder fails before training.
  const bool has_feedback = std::ranges::count(saved->buffers, feedback_name(comm_),
                                               &mpx::CheckpointInfo::Entry::name) != 0;
  const mpx::CheckpointInfo info = mpx::load_checkpoint(
      flags_.checkpoint, adam_, scaler_, own_state(flags_.error_feedback && has_feedback));
  scaler_.set_mode(flags_.policy.scaler_mode);
  mpx::AdamWOptions options = adam_.options();
  options.wire = flags_.wire;
  adam_.set_options(options);
  if (comm_.rank() == 0)
    std::printf("resumed after step %d, which was saved on %d ranks\n", step_, info.ranks);
}

void Trainer::report(double loss) {
  if (comm_.rank() != 0) return;
  const mpx::ScalerStats stats = scaler_.stats();
  std::printf("step %5d  loss %.4f  norm %.3f  scale %.0f  skipped %" PRId64 "%s\n", step_, loss,
              grad_norm_, stats.scale, stats.overflows,
              stats.at_floor ? "  (overflowing at the lowest scale)" : "");
  std::fflush(stdout);
}

void Trainer::run() {
  if (comm_.rank() == 0) {
    std::size_t parameters = 0;
    for (const Storage& weights : weights_) parameters += weights.count;
    std::printf("%zu bytes of text, %zu parameters, %d ranks, policy %s, state %s\n", text_.size(),
                parameters, comm_.size(), flags_.policy.name.c_str(),
                std::string(mpx::to_string(flags_.state)).c_str());
  }
  resume();

  const int last = std::min(flags_.steps, flags_.stop_at.value_or(flags_.steps));
  while (step_ < last) {
    double loss = 0;
    std::size_t samples = 0;
    do {
      loss += train_step();
      samples += comm_.rank() == 0 ? flags_.batch : 0;
    } while (step_ % flags_.every != 0 && step_ < last);
    report(mean_over_ranks(loss, samples));
    if (!flags_.checkpoint.empty()) save();
  }

  const double loss = held_out_loss();
  if (!std::isfinite(loss))
    throw mpx::Error(mpx::ErrorCode::diverged, "the held-out loss is not finite; try a lower --lr");
  if (comm_.rank() != 0) return;
  const mpx::AdamWMemory memory = adam_.memory();
  std::printf("bytes per rank: %zu of moments, %zu in all\nheld-out loss %.4f\n", memory.moments,
              memory.total(), loss);
}

}  // namespace train
