#include "oracle/wire_bound.hpp"

#include <algorithm>
#include <cmath>
#include <string>

namespace mpx::oracle {
namespace {

double magnitude(Interval value) { return std::max(std::fabs(value.low), std::fabs(value.high)); }

// Rounds both ends, and returns whether they stay in range.
bool round_ends(DType dtype, Interval& value) {
  const Rounded low = round_to(dtype, static_cast<float>(value.low));
  const Rounded high = round_to(dtype, static_cast<float>(value.high));
  value = {value_of(dtype, low.code), value_of(dtype, high.code)};
  return !low.flagged && !high.flagged;
}

Interval times(Interval value, float factor) {
  const auto [low, high] = std::minmax(
      {static_cast<float>(value.low) * factor, static_cast<float>(value.high) * factor});
  return {low, high};
}

// Half a step among normal codes, or among subnormal ones. A block's scale adds a few roundings in
// fp32, whose own subnormals end at 2^-149.
double encoding_error(Wire wire, double magnitude, double amax) {
  const double scaling = 0x1p-21 * magnitude + 0x1p-148;
  switch (wire) {
    case Wire::bf16: return std::max(0x1p-8 * magnitude, 0x1p-134);
    case Wire::fp16: return std::max(0x1p-11 * magnitude, 0x1p-25);
    case Wire::mxfp8:
      return std::max({0x1p-4 * magnitude, 0x1p-9 * amax / 448, 0x1p-137}) + scaling;
    case Wire::fp8: return std::max(0x1p-4 * magnitude, 0x1p-10 * amax / 448) + scaling;
    case Wire::int8: return amax / 254 * (1 + 0x1p-21) + scaling;
    default: return 0;
  }
}

}  // namespace

Senders ranks_by_host(const Communicator& comm) {
  std::map<std::string, std::size_t> indices;
  Senders senders;
  for (int rank = 0; rank < comm.size(); ++rank) {
    const auto [place, is_new] = indices.emplace(comm.host(rank), senders.size());
    if (is_new) senders.emplace_back();
    senders[place->second].push_back(rank);
  }
  return senders;
}

Senders senders_of(const Communicator& comm) {
  Senders senders = ranks_by_host(comm);
  const bool flat =
      comm.algorithm() == Algorithm::direct || comm.algorithm() == Algorithm::doubling;
  if (!flat && senders.size() > 1) return senders;
  senders.clear();
  for (int rank = 0; rank < comm.size(); ++rank) senders.push_back({rank});
  return senders;
}

WireBound::WireBound(const Problem& problem, const BufferSpec& spec, Senders senders)
    : collective_(problem.collective),
      wire_(problem.wire),
      data_(problem, spec),
      senders_(std::move(senders)),
      edges_(1) {
  for (int rank = 0; rank < problem.ranks && is_sliced(collective_); ++rank)
    edges_.push_back((reduces(collective_) ? data_.kept(rank) : data_.given(rank)).end);
  edges_.push_back(spec.count);
  if (!reduces(collective_)) return;
  if (collective_ == Collective::allreduce && problem.scale != 0) {
    const double exponent = std::ceil(std::log2(std::fabs(problem.scale)));
    late_ = static_cast<float>(std::exp2(std::clamp(exponent, -126.0, 127.0)));
  }
  early_ = static_cast<float>(problem.scale / late_ / (problem.op == Op::mean ? problem.ranks : 1));
}

Span WireBound::block_at(std::size_t position) const {
  const auto after = std::upper_bound(edges_.begin(), edges_.end(), position);
  const std::size_t begin = position - (position - *(after - 1)) % kWireBlock;
  return {begin, std::min(begin + kWireBlock, *after)};
}

const BlockBounds& WireBound::bounds(Span block) {
  // In an allgather, a multiplier goes with the slice.
  const std::size_t slice =
      reduces(collective_)
          ? 0
          : std::upper_bound(edges_.begin(), edges_.end(), block.begin) - edges_.begin();
  const std::pair key(block.begin % data_.spec().period, slice * 2 * kWireBlock + block.size());
  const auto found = known_.find(key);
  return found != known_.end() ? found->second : known_[key] = derive(block);
}

WireBound::Intervals WireBound::host_sums(Span block, const std::vector<int>& ranks,
                                          bool& flagged) const {
  const Arithmetic arithmetic = {.in = data_.spec().in, .accum = data_.arithmetic().accum};
  Intervals sums;
  std::vector<Term> terms(ranks.size());
  for (std::size_t i = block.begin; i < block.end; ++i) {
    for (std::size_t r = 0; r < ranks.size(); ++r)
      terms[r] = {data_.input(ranks[r], i), data_.multiplier(ranks[r])};
    const Rounded sum = reduced(arithmetic, terms);
    flagged = flagged || sum.flagged;
    sums.push_back({value_of(DType::fp32, sum.code), value_of(DType::fp32, sum.code)});
  }
  return sums;
}

// Widens each interval by what the wire may do to it, and returns whether all stay in range.
bool WireBound::encode(Intervals& values) const {
  const std::size_t length = wire_ == Wire::mxfp8 ? 32 : kWireBlock;
  const DType range = wire_ == Wire::fp16 ? DType::fp16 : DType::bf16;
  bool in_range = true;
  for (std::size_t first = 0; first < values.size(); first += length) {
    const auto block = std::span(values).subspan(first, std::min(length, values.size() - first));
    double amax = 0;
    for (const Interval value : block) amax = std::max(amax, magnitude(value));
    for (Interval& value : block) {
      const double error = encoding_error(wire_, magnitude(value), amax);
      value = {value.low - error, value.high + error};
      in_range = round_ends(DType::fp32, value) && in_range && magnitude(value) <= largest(range);
    }
  }
  return in_range;
}

bool WireBound::add_up(const std::vector<Intervals>& terms, Intervals& sums) const {
  const DType accum = data_.arithmetic().accum;
  bool in_range = true;
  Intervals level;
  for (std::size_t i = 0; i < terms[0].size(); ++i) {
    level.clear();
    for (const Intervals& term : terms) in_range &= round_ends(accum, level.emplace_back(term[i]));
    for (std::size_t n = level.size(); n > 1; n = (n + 1) / 2) {
      for (std::size_t j = 0; j < n; j += 2) {
        const Interval other = j + 1 < n ? level[j + 1] : Interval();
        level[j / 2] = {level[j].low + other.low, level[j].high + other.high};
        in_range &= round_ends(accum, level[j / 2]);
      }
    }
    in_range &= round_ends(DType::fp32, sums.emplace_back(times(level[0], early_)));
  }
  return in_range;
}

BlockBounds WireBound::derive(Span block) {
  BlockBounds bounds;
  Intervals values;
  bool in_range = true;
  if (reduces(collective_)) {
    std::vector<Intervals> terms;
    for (const std::vector<int>& ranks : senders_)
      in_range &= encode(terms.emplace_back(host_sums(block, ranks, bounds.must_flag)));
    in_range = in_range && !bounds.must_flag && add_up(terms, values);
  } else {
    for (std::size_t i = block.begin; i < block.end; ++i) {
      const Rounded own = copied(data_.spec().in, DType::fp32, data_.terms(i)[0], true);
      bounds.must_flag = bounds.must_flag || own.flagged;
      values.push_back({value_of(DType::fp32, own.code), value_of(DType::fp32, own.code)});
    }
  }
  if (collective_ != Collective::reduce_scatter) in_range = in_range && encode(values);
  for (Interval& value : values)
    in_range = in_range && round_ends(data_.spec().out, value = times(value, late_));
  if (in_range && !bounds.must_flag) bounds.elements = std::move(values);
  return bounds;
}

}  // namespace mpx::oracle
