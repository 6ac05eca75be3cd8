#include "oracle/problem.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <sstream>
#include <utility>

namespace mpx::oracle {
namespace {

constexpr std::array kCollectives = {Collective::allreduce, Collective::reduce_scatter,
                                     Collective::allgather, Collective::broadcast};

// In [0, 1), from the upper bits.
float unit(std::uint64_t random) { return static_cast<float>(random >> 40) * 0x1p-24F; }

}  // namespace

std::span<const Collective> all_collectives() { return kCollectives; }

std::string_view to_string(Collective collective) {
  constexpr std::array kNames = {"allreduce", "reduce_scatter", "allgather", "broadcast"};
  return kNames.at(static_cast<std::size_t>(collective));
}

bool reduces(Collective collective) {
  return collective == Collective::allreduce || collective == Collective::reduce_scatter;
}

bool is_sliced(Collective collective) {
  return collective == Collective::reduce_scatter || collective == Collective::allgather;
}

std::string describe(const Problem& problem) {
  constexpr std::array kPatterns = {"uniform",  "wide-range", "order-sensitive", "Gaussian",
                                    "any bits", "one inf",    "one NaN",         "one overflow"};
  std::ostringstream text;
  text << to_string(problem.collective) << " on " << problem.ranks << " ranks, ";
  if (reduces(problem.collective)) {
    text << to_string(problem.op) << " in " << to_string(problem.accum) << ", scale "
         << problem.scale << ", ";
  }
  if (problem.wire != Wire::exact) text << "wire " << to_string(problem.wire) << ", ";
  if (problem.collective == Collective::broadcast) text << "root " << problem.root << ", ";
  text << (problem.in_place ? "in place" : "out of place");
  for (const BufferSpec& buffer : problem.buffers) {
    text << "; " << buffer.count << ' ' << to_string(buffer.in) << " to " << to_string(buffer.out)
         << ", " << kPatterns.at(static_cast<std::size_t>(buffer.pattern))
         << (buffer.counts.empty() ? "" : ", unequal slices")
         << (buffer.multipliers ? ", multipliers" : "");
  }
  return text.str();
}

// The finalizer of SplitMix64, on a Weyl sequence.
std::uint64_t mix(std::uint64_t a, std::uint64_t b) {
  std::uint64_t x = a + (b + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

Data::Data(const Problem& problem, const BufferSpec& spec)
    : collective_(problem.collective),
      ranks_(problem.ranks),
      root_(problem.root),
      check_inf_(problem.check_inf),
      spec_(spec),
      arithmetic_{spec.in, spec.out, problem.op, problem.accum, problem.scale},
      bounds_(1) {
  for (int rank = 0; rank < ranks_; ++rank) {
    bounds_.push_back(bounds_.back() +
                      (spec.counts.empty() ? spec.count / ranks_ : spec.counts[rank]));
  }
  if (spec.count > 0) {
    // Half the time it is the last element of the last rank, where a flag is most easily lost.
    const bool last = spec.seed % 2 == 0;
    odd_position_ = last ? spec.count - 1 : mix(spec.seed, 1) % spec.count;
    odd_rank_ = last ? ranks_ - 1 : static_cast<int>(mix(spec.seed, 2) % ranks_);
  }
  if (!is_float(spec.in)) return;

  const bool sums = reduces(collective_);
  const float terms = sums ? static_cast<float>(ranks_) : 1;
  const float ceiling =
      std::min({largest(spec.in), largest(spec.out), largest(sums ? problem.accum : spec.in)});
  amplitude_ = std::min(1.0F, ceiling / terms);
  // Rounding an input up must not carry the sum past the ceiling.
  const Code top = round_to(spec.in, amplitude_).code;
  if (value_of(spec.in, top) * terms > ceiling) amplitude_ *= 0.75F;
  lowest_exponent_ = std::ilogb(smallest(spec.in));
  highest_exponent_ = std::max(lowest_exponent_, std::ilogb(ceiling / terms) - 3);
}

Span Data::given(int rank) const {
  if (collective_ == Collective::allgather) return {bounds_[rank], bounds_[rank + 1]};
  return {0, collective_ == Collective::broadcast && rank != root_ ? 0 : spec_.count};
}

Span Data::kept(int rank) const {
  if (collective_ == Collective::reduce_scatter) return {bounds_[rank], bounds_[rank + 1]};
  return {0, spec_.count};
}

Code Data::input(int rank, std::size_t position) const {
  // Without a reduction only one rank supplies an element, so it depends on the position alone.
  const bool sums = reduces(collective_);
  const std::uint64_t element =
      mix(spec_.seed, position < spec_.period ? position : position % spec_.period);
  const std::uint64_t random = mix(element, sums ? rank : 0);
  const Code any_code = static_cast<Code>(random >> (64 - 8 * size_of(spec_.in)));
  if (spec_.pattern == Pattern::any_bits) return any_code;
  if (!is_float(spec_.in)) {
    if (spec_.pattern != Pattern::uniform && spec_.pattern != Pattern::gaussian) return any_code;
    return static_cast<Code>(spec_.in == DType::int32 ? random % 3 - 1 : random % 2);
  }

  float value = random_value(rank, element, random);
  if (position == odd_position_) {
    const bool chosen = !sums || rank == odd_rank_;
    if (spec_.pattern == Pattern::one_inf && chosen) value = std::copysign(INFINITY, value);
    if (spec_.pattern == Pattern::one_nan && chosen) value = NAN;
    if (spec_.pattern == Pattern::one_overflow) value = largest(spec_.in);
  }
  return round_to(spec_.in, value).code;
}

float Data::random_value(int rank, std::uint64_t element, std::uint64_t random) const {
  const float sign = 1 - 2 * static_cast<float>(random % 2);
  if (spec_.pattern == Pattern::wide) {
    // The ranks' values of an element lie near each other, so that each of them counts.
    const int binades = highest_exponent_ - lowest_exponent_ + 1;
    const int exponent =
        lowest_exponent_ + static_cast<int>(element % binades) - static_cast<int>(random / 2 % 4);
    return sign * std::ldexp(1 + unit(random), exponent);
  }
  if (spec_.pattern == Pattern::ordered) {
    const float large = std::ldexp(1 + unit(element), highest_exponent_);
    if (std::cmp_equal(element % ranks_, rank)) return large;
    if (std::cmp_equal(element / ranks_ % ranks_, rank)) return -large;
    const auto quarters = static_cast<float>(random / 2 % 8);
    return sign * std::ldexp(quarters, highest_exponent_ - precision(arithmetic_.accum) - 1);
  }
  if (spec_.pattern == Pattern::gaussian) {
    const float normal = std::sqrt(-2 * std::log(1 - unit(random))) *
                         std::cos(std::numbers::pi_v<float> * unit(random << 24));
    return std::clamp(normal / 4, -1.0F, 1.0F) * amplitude_;
  }
  return sign * unit(random) * amplitude_;
}

float Data::multiplier(int rank) const {
  constexpr std::array kMultipliers = {1.0F, 4.0F, 0.3F, -0.5F, 1.7F};
  return spec_.multipliers ? kMultipliers[(spec_.seed % 5 + rank) % kMultipliers.size()] : 1;
}

std::span<const Term> Data::terms(std::size_t position) {
  terms_.clear();
  const auto add = [&](int rank) { terms_.push_back({input(rank, position), multiplier(rank)}); };
  if (reduces(collective_)) {
    for (int rank = 0; rank < ranks_; ++rank) add(rank);
  } else if (collective_ == Collective::broadcast) {
    add(root_);
  } else {
    const auto after = std::upper_bound(bounds_.begin(), bounds_.end(), position);
    add(static_cast<int>(after - bounds_.begin()) - 1);
  }
  return terms_;
}

Rounded Data::expected(std::size_t position) {
  if (reduces(collective_)) return reduced(arithmetic_, terms(position));
  return copied(spec_.in, spec_.out, terms(position)[0], check_inf_);
}

}  // namespace mpx::oracle
