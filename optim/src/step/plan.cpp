#include "step/plan.hpp"

#include <algorithm>

namespace mpx::detail {

StepPlan::Presence StepPlan::own_presence(std::size_t parameter) const {
  const ConstBuffer& gradient = optimizer_.parameters[parameter].gradient;
  if (gradient.data == nullptr) return {.lacking = 1};
  const auto code = static_cast<std::uint8_t>(index_of(gradient.dtype) + 1);
  return {code, static_cast<std::uint8_t>(~code)};
}

bool StepPlan::is_stale(Indices parameters) const {
  return std::ranges::any_of(
      parameters, [&](std::size_t index) { return entries_[index].own != own_presence(index); });
}

void StepPlan::renew(Indices parameters, const Agreement& agreement) {
  if (agreement.fault) parameters = {};
  std::vector<Presence> all;
  for (const std::size_t index : parameters) all.push_back(own_presence(index));
  const Buffer bytes{all.data(), all.size() * sizeof(Presence), DType::uint8};
  submit(optimizer_.comm, {.collective = Collective::allreduce,
                           .inputs = std::span(&bytes, 1),
                           .outputs = std::span(&bytes, 1),
                           .op = Op::max,
                           .agreement = &agreement});
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Parameter& parameter = optimizer_.parameters[parameters[i]];
    const auto describe_dtype = [&](Fingerprint& fingerprint) {
      fingerprint.about("parameter", parameter.name);
      fingerprint.add("the gradient's dtype", parameter.gradient.data == nullptr
                                                  ? ""
                                                  : to_string(parameter.gradient.dtype));
    };
    if (all[i].highest != 0 && all[i].highest != static_cast<std::uint8_t>(~all[i].lowest))
      agree(optimizer_.comm, {agreement.operation, {}, describe_dtype});  // It throws.
    entries_[parameters[i]] = {own_presence(parameters[i]), all[i]};
  }
}

// Those in the norm come first, so that the others do not change where its terms are cut.
void StepPlan::list(Indices parameters, const PartResiduals* residuals, PartCall& call) {
  for (const bool in_norm : {true, false}) {
    for (const std::size_t index : parameters) {
      if (has_gradient(index) && optimizer_.parameters[index].in_norm == in_norm)
        add_gradient(index, residuals, call);
    }
  }
}

void StepPlan::add_gradient(std::size_t parameter, const PartResiduals* residuals, PartCall& call) {
  const Shard& shard = optimizer_.shard;
  const ConstBuffer& gradient = optimizer_.parameters[parameter].gradient;
  const Presence& presence = entries_[parameter].all;
  if (gradient.data == nullptr && !zeros_)
    zeros_ = optimizer_.kernels().allocate(kZeros * sizeof(float));
  const ConstBuffer zeros{zeros_.get(), kZeros, static_cast<DType>(presence.highest - 1),
                          optimizer_.device.memory()};
  for (const Part& part : shard.parts_of(parameter)) {
    const Holding* held = shard.holding(part);
    const std::size_t residual =
        residuals != nullptr ? residuals->start_of(shard.index_of(part)) : 0;
    // All ranks cut a part alike, so that those without a gradient need only so many zeros.
    const std::size_t piece = presence.lacking != 0 ? kZeros : part.count;
    for (std::size_t first = 0; first < part.count; first += piece) {
      const std::size_t count = std::min(piece, part.count - first);
      call.add(gradient.data != nullptr ? slice(gradient, part.first + first, count)
                                        : slice(zeros, 0, count),
               held != nullptr ? slice(held->gradients(), first, count)
                               : Buffer{nullptr, 0, optimizer_.options.grad_shard},
               {part.owner, optimizer_.parameters[parameter].in_norm, residual + first});
    }
  }
}

}  // namespace mpx::detail
