#include "oracle/contract.hpp"

#include <algorithm>
#include <cmath>

namespace mpx::oracle {
namespace {

bool is_integer(DType dtype) { return dtype == DType::int32 || dtype == DType::uint8; }

float weighted(DType in, Term term) {
  return static_cast<float>(value_of(in, term.code)) * term.multiplier;
}

Rounded reduced_integers(const Arithmetic& arithmetic, std::span<const Term> terms) {
  const double total = reduced_in_fp64(arithmetic, terms);  // Exact for up to 2^22 ranks.
  const auto code = static_cast<Code>(static_cast<std::int64_t>(total));
  return {arithmetic.in == DType::uint8 ? code % 256 : code, false};
}

Rounded extreme(const Arithmetic& arithmetic, std::span<const Term> terms) {
  const auto below = [](float a, float b) {
    return a < b || (a == b && std::signbit(a) && !std::signbit(b));
  };
  float best = weighted(arithmetic.in, terms[0]);
  bool flagged = false;
  for (const Term term : terms) {
    const float value = weighted(arithmetic.in, term);
    flagged = flagged || !std::isfinite(value);
    const bool better = arithmetic.op == Op::max ? below(best, value) : below(value, best);
    if (better || std::isnan(value)) best = value;
  }
  const Rounded result = round_to(arithmetic.out, best);
  return {result.code, flagged || result.flagged};
}

}  // namespace

Rounded reduced(const Arithmetic& arithmetic, std::span<const Term> terms) {
  if (is_integer(arithmetic.in)) return reduced_integers(arithmetic, terms);
  if (arithmetic.op == Op::max || arithmetic.op == Op::min) return extreme(arithmetic, terms);

  bool flagged = false;
  const auto accumulate = [&](float value) {
    const Rounded rounded = round_to(arithmetic.accum, value);
    flagged = flagged || rounded.flagged;
    return static_cast<float>(value_of(arithmetic.accum, rounded.code));
  };
  thread_local std::vector<float> level;
  level.clear();
  for (const Term term : terms) level.push_back(accumulate(weighted(arithmetic.in, term)));
  for (std::size_t n = level.size(); n > 1; n = (n + 1) / 2) {
    for (std::size_t i = 0; i < n; i += 2) {
      level[i / 2] = i + 1 < n ? accumulate(level[i] + level[i + 1]) : level[i];
    }
  }
  const double divisor = arithmetic.op == Op::mean ? static_cast<double>(terms.size()) : 1;
  const Rounded result =
      round_to(arithmetic.out, level[0] * static_cast<float>(arithmetic.scale / divisor));
  return {result.code, flagged || result.flagged};
}

Rounded copied(DType in, DType out, Term term, bool check_inf) {
  if (in != out || term.multiplier != 1) return round_to(out, weighted(in, term));
  return {term.code, check_inf && !std::isfinite(value_of(in, term.code))};
}

double reduced_in_fp64(const Arithmetic& arithmetic, std::span<const Term> terms) {
  const auto value = [&](Term term) {
    return value_of(arithmetic.in, term.code) * term.multiplier;
  };
  double result = value(terms[0]);
  for (const Term term : terms.subspan(1)) {
    result = arithmetic.op == Op::max   ? std::max(result, value(term))
             : arithmetic.op == Op::min ? std::min(result, value(term))
                                        : result + value(term);
  }
  return result * arithmetic.scale /
         (arithmetic.op == Op::mean ? static_cast<double>(terms.size()) : 1);
}

}  // namespace mpx::oracle
