#include "message/wire.hpp"

#include <algorithm>
#include <cmath>

#include "comm/feedback_state.hpp"
#include "engine/call.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "topology/topology.hpp"

namespace mpx::detail {
namespace {

// The least power of two that is no smaller, within fp32's normal range.
double power_of_two_from(double scale) {
  int exponent = 0;
  const double fraction = std::frexp(std::fabs(scale), &exponent);
  return std::ldexp(1.0, std::clamp(fraction == 0.5 ? exponent - 1 : exponent, -126, 127));
}

Residuals residuals_in(const FeedbackState& state, std::size_t first, double load, double store) {
  const Residuals residuals = {state.now() + first, state.before() + first,
                               StandardFloatMode::settled(static_cast<float>(load)),
                               StandardFloatMode::settled(static_cast<float>(store))};
  if (!std::isnormal(residuals.load) || !std::isnormal(residuals.store))
    reject("the scale is too near 0 or too large for error feedback");
  return residuals;
}

Residuals advanced(Residuals residuals, std::size_t count) {
  if (residuals.now == nullptr) return residuals;
  residuals.now += count;
  residuals.before += count;
  return residuals;
}

}  // namespace

BlockFormat format_of(Wire wire) {
  switch (wire) {
    case Wire::bf16: return {DType::bf16};
    case Wire::fp16: return {DType::fp16};
    case Wire::mxfp8: return wire_blocks(DType::e4m3fn, BlockScale::mx);
    case Wire::fp8: return wire_blocks(DType::e4m3fn, BlockScale::amax);
    case Wire::int8: return wire_blocks(kInt8, BlockScale::amax);
    case Wire::exact: break;
  }
  return {DType::fp32};
}

void WirePlan::assign(const Call& call) {
  proxy_ = owner_ = {};
  if (!is_lossy(call.wire)) {
    if (call.feedback != nullptr) reject("error feedback needs a lossy wire");
    return;
  }
  const auto reject_for = [&](std::string_view subject) {
    reject(std::string(subject) + " needs the exact wire, not " +
           std::string(to_string(call.wire)));
  };
  if (call.op == Op::max || call.op == Op::min) reject_for(to_string(call.op));
  for (const Segment& segment : call.segments) {
    if (is_integer(segment.in)) reject_for(to_string(segment.in));
  }
  const StandardFloatMode mode;
  const double scale = StandardFloatMode::settled(call.scale);
  const double power = call.collective == Collective::allreduce ? power_of_two_from(scale) : 1;
  late = StandardFloatMode::settled(static_cast<float>(power));
  early = reduction_factor(call.op, scale / power, call.size);
}

void WirePlan::fit_feedback(const Call& call, const Topology& topology, const Device& device) {
  FeedbackState& state = *call.feedback;
  const Cut cut = call.reduces() ? call.reduction_cut() : Cut::slices;
  starts_.assign(call.size, 0);
  std::size_t count = 0;
  ResidualLayout layout;
  const auto add = [&](int owner) {
    for (const Segment& segment : call.segments) {
      const Range range = call.owned(segment, cut, owner);
      if (range.size() == 0) continue;
      count += range.size();
      for (const std::size_t part : {segment.first_block, range.begin, range.end}) layout.add(part);
    }
  };
  // An optimizer has given each segment its place, and its outputs are not rounded again.
  const bool placed = !call.ownership.empty();
  const bool rounds_output = call.collective != Collective::reduce_scatter ||
                             std::any_of(call.segments.begin(), call.segments.end(),
                                         [](const Segment& s) { return s.out != DType::fp32; });
  if (!placed && state.has_optimizer) reject("the error feedback belongs to an optimizer");
  layout.add(static_cast<std::uint64_t>(call.collective));
  layout.add(call.blocks);
  for (const int owner : topology.proxied()) {
    if (placed || !call.reduces()) break;
    starts_[owner] = count;
    add(owner);
  }
  const std::size_t own_start = count;
  if (rounds_output) add(call.rank);
  if (!placed) state.fit(count, layout, device);

  const StandardFloatMode mode;
  const double carried = StandardFloatMode::settled(placed ? 1 : state.loss_scale);
  proxy_ = residuals_in(state, 0, carried / call.scale, call.scale / carried);
  if (call.scale_at != nullptr) proxy_.factors_at = call.scale_at->of_residuals.data();
  if (rounds_output) owner_ = residuals_in(state, own_start, carried / late, 1 / carried);
}

Residuals WirePlan::proxy_residuals(int owner, std::size_t passed) const {
  return proxy_.now != nullptr ? advanced(proxy_, starts_[owner] + passed) : proxy_;
}

Residuals WirePlan::owner_residuals(std::size_t passed) const { return advanced(owner_, passed); }

}  // namespace mpx::detail
