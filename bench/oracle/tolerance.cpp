#include "oracle/tolerance.hpp"

#include <cmath>

namespace mpx::oracle {
namespace {

struct Tolerance {
  double relative = 0;
  double absolute = 0;
};

std::optional<Tolerance> tolerance_of(const Problem& problem) {
  if (problem.buffers.size() != 1 || problem.op != Op::sum || problem.scale != 1 ||
      problem.wire != Wire::exact)
    return {};
  const BufferSpec& spec = problem.buffers[0];
  if (spec.pattern != Pattern::uniform || spec.multipliers || spec.in != spec.out) return {};

  const DType accum = problem.accum;
  const double s = reduces(problem.collective) ? problem.ranks : 1;
  const bool usual_accum = accum == DType::fp32 || accum == spec.in;
  switch (spec.in) {
    case DType::int32:
    case DType::uint8: return Tolerance{};
    case DType::fp32:
      return usual_accum ? std::optional(Tolerance{1e-5 * s, 1e-6 * s}) : std::nullopt;
    case DType::fp16: return usual_accum ? std::optional(Tolerance{1e-2, 5e-4 * s}) : std::nullopt;
    case DType::bf16:
    case DType::hif8: return {};
    default: break;
  }
  if (accum == DType::fp32) return Tolerance{};
  if (accum == DType::fp16) return Tolerance{0, widest_gap(spec.in, s)};
  if (accum == spec.in) return Tolerance{0, 2 * widest_gap(spec.in, s)};
  return {};
}

double sum_in_rank_order(const Arithmetic& arithmetic, std::span<const Term> terms) {
  if (!is_float(arithmetic.in)) return value_of(arithmetic.in, reduced(arithmetic, terms).code);
  const auto rounded = [](DType dtype, float value) {
    return static_cast<float>(value_of(dtype, round_to(dtype, value).code));
  };
  const DType accum = size_of(arithmetic.in) == 1 ? arithmetic.accum : DType::fp32;
  float sum = 0;
  for (const Term term : terms) {
    sum = rounded(accum, sum + static_cast<float>(value_of(arithmetic.in, term.code)));
  }
  return rounded(arithmetic.out, sum);
}

}  // namespace

bool has_mscclpp_tolerance(DType dtype, DType accum) {
  return tolerance_of({.buffers = {{.in = dtype, .out = dtype}}, .accum = accum}).has_value();
}

std::optional<Findings> by_mscclpp_tolerance(Trial& trial, Trial::Scope scope) {
  const std::optional<Tolerance> tolerance = tolerance_of(trial.problem());
  if (!tolerance) return {};
  Findings findings;
  trial.visit(scope, [&](Data& data, std::size_t position, Code code) {
    const double expected = sum_in_rank_order(data.arithmetic(), data.terms(position));
    const double allowed = tolerance->absolute + tolerance->relative * std::fabs(expected);
    findings.add_bounded(data.spec().out, position, code, {expected - allowed, expected + allowed});
  });
  return findings;
}

}  // namespace mpx::oracle
