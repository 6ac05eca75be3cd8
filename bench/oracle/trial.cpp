#include "oracle/trial.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <sstream>
#include <utility>

#include "oracle/device_memory.hpp"

namespace mpx::oracle {
namespace {

constexpr std::size_t kGuard = 128;
constexpr std::byte kGuardByte{0xA5};
constexpr int kPoisonByte = 0x5A;

Code load(const std::byte* elements, std::size_t index, std::size_t width) {
  Code code = 0;
  std::memcpy(&code, elements + index * width, width);
  return code;
}

std::string show(DType dtype, Code code) {
  std::ostringstream text;
  text << std::setprecision(9) << value_of(dtype, code) << " (0x" << std::hex << std::uppercase
       << std::setfill('0') << std::setw(2 * static_cast<int>(size_of(dtype))) << code << ')';
  return text.str();
}

void compare(DType dtype, std::size_t index, Code got, Code expected, Findings& findings) {
  if (got == expected) return;
  double difference = std::fabs(value_of(dtype, got) - value_of(dtype, expected));
  if (std::isnan(difference)) difference = INFINITY;
  findings.max_difference = std::max(findings.max_difference, difference);
  findings.total_difference += difference;
  if (findings.mismatches++ == 0) {
    findings.first = "index " + std::to_string(index) + ": got " + show(dtype, got) +
                     ", expected " + show(dtype, expected);
  }
}

// Calls use(offset, bytes) for each repeat of `period` bytes in `total`.
template <class Use>
void for_each_repeat(std::size_t total, std::size_t period, const Use& use) {
  for (std::size_t offset = 0; offset < total; offset += period) {
    use(offset, std::min(period, total - offset));
  }
}

}  // namespace

void Findings::add_fault(const std::string& what) {
  if (mismatches++ == 0) first = what;
}

void Findings::add_bounded(DType dtype, std::size_t index, Code got, Interval allowed) {
  ++compared;
  const double value = value_of(dtype, got);
  if (value >= allowed.low && value <= allowed.high) return;
  const double beyond =
      std::isnan(value) ? INFINITY : std::max(allowed.low - value, value - allowed.high);
  max_difference = std::max(max_difference, beyond);
  total_difference += beyond;
  if (mismatches++ != 0) return;
  std::ostringstream text;
  text << std::setprecision(9) << "index " << index << ": got " << show(dtype, got)
       << ", expected from " << allowed.low << " to " << allowed.high;
  first = text.str();
}

void Findings::merge(const Findings& other) {
  if (mismatches == 0) first = other.first;
  compared += other.compared;
  mismatches += other.mismatches;
  max_difference = std::max(max_difference, other.max_difference);
  total_difference += other.total_difference;
  expects_flag = expects_flag || other.expects_flag;
  allows_flag = allows_flag || other.allows_flag;
}

std::size_t Trial::Region::used() const { return data + bytes + kGuard - memory.get(); }

Code Trial::Pair::code_at(std::size_t position) const {
  return load(output, position - kept.begin, size_of(data.spec().out));
}

Trial::Trial(Problem problem, int rank)
    : problem_(std::move(problem)),
      rank_(rank),
      reduce_options_{.op = problem_.op,
                      .accum = problem_.accum,
                      .scale = problem_.scale,
                      .wire = problem_.wire},
      gather_options_{.check_inf = problem_.check_inf, .wire = problem_.wire} {
  const bool listed = std::any_of(problem_.buffers.begin(), problem_.buffers.end(),
                                  [](const BufferSpec& spec) { return !spec.counts.empty(); });
  for (BufferSpec& spec : problem_.buffers) {
    // So that blocks repeat too.
    if (problem_.lossy()) spec.period = std::max(kWireBlock, spec.period / kWireBlock * kWireBlock);
    add_pair(spec);
    for (int r = 0; listed && r < problem_.ranks; ++r) {
      reduce_options_.counts.push_back(spec.counts.empty() ? spec.count / problem_.ranks
                                                           : spec.counts[r]);
    }
  }
  gather_options_.counts = reduce_options_.counts;
  reset();
}

void Trial::add_pair(const BufferSpec& spec) {
  const Data data(problem_, spec);
  Pair& pair = pairs_.emplace_back(Pair{data, data.given(rank_), data.kept(rank_)});
  const std::size_t in_width = size_of(spec.in);
  const std::size_t out_width = size_of(spec.out);

  const auto allocate = [&](std::size_t count, std::size_t width) {
    const std::uint64_t random = mix(spec.seed, 2 * std::size_t{1} * rank_ + pair.regions.size());
    const std::size_t shift = problem_.misaligned ? random % 64 / width * width : 0;
    Region& region = pair.regions.emplace_back();
    region.bytes = count * width;
    const std::size_t total = (region.bytes + shift + 3 * kGuard - 1) / kGuard * kGuard;
    region.memory.reset(static_cast<std::byte*>(std::aligned_alloc(kGuard, total)));
    if (!region.memory) throw std::bad_alloc();
    if (problem_.memory == Memory::device) region.on_device = allocate_on_device(total);
    return region.data = region.memory.get() + kGuard + shift;
  };
  if (problem_.in_place && in_width == out_width) {
    std::byte* whole = allocate(spec.count, in_width);
    pair.input = whole + pair.given.begin * in_width;
    pair.output = whole + pair.kept.begin * out_width;
  } else {
    pair.input = allocate(pair.given.size(), in_width);
    pair.output = allocate(pair.kept.size(), out_width);
  }

  pair.pristine.resize(std::min(pair.given.size(), spec.period) * in_width);
  for (std::size_t i = 0; i * in_width < pair.pristine.size(); ++i) {
    const Code code = data.input(rank_, pair.given.begin + i);
    std::memcpy(&pair.pristine[i * in_width], &code, in_width);
  }

  Multiplier multiplier = data.multiplier(rank_);
  if (spec.multipliers && rank_ % 2 == 1) {
    const float value = data.multiplier(rank_);
    pair.multiplier = std::make_shared<float>(value);
    if (problem_.memory == Memory::device) {
      pair.multiplier = allocate_on_device(sizeof value);
      upload(pair.multiplier.get(), &value, sizeof value);
    }
    multiplier = static_cast<const float*>(pair.multiplier.get());
  }
  // Whatever a call must not touch is null.
  const auto or_null = [](std::byte* pointer, Span span) {
    return span.size() > 0 ? pointer : nullptr;
  };
  const bool broadcast = problem_.collective == Collective::broadcast;
  inputs_.push_back({or_null(pair.regions.front().for_call(pair.input), pair.given),
                     broadcast ? spec.count : pair.given.size(), spec.in, problem_.memory,
                     multiplier});
  outputs_.push_back({or_null(pair.regions.back().for_call(pair.output), pair.kept),
                      pair.kept.size(), spec.out, problem_.memory});
}

void Trial::reset() {
  for (Pair& pair : pairs_) {
    const std::size_t input_bytes = pair.given.size() * size_of(pair.data.spec().in);
    for (const Region& region : pair.regions) {
      std::fill_n(region.data - kGuard, kGuard, kGuardByte);
      std::fill_n(region.data + region.bytes, kGuard, kGuardByte);
      if (region.data != pair.input || region.bytes != input_bytes) {
        std::memset(region.data, kPoisonByte, region.bytes);
      }
    }
    for_each_repeat(input_bytes, pair.pristine.size(), [&](std::size_t offset, std::size_t bytes) {
      std::memcpy(pair.input + offset, pair.pristine.data(), bytes);
    });
    for (const Region& region : pair.regions) {
      if (region.on_device) upload(region.on_device.get(), region.memory.get(), region.used());
    }
  }
}

void Trial::fetch() {
  for (const Pair& pair : pairs_) {
    for (const Region& region : pair.regions) {
      if (region.on_device) download(region.memory.get(), region.on_device.get(), region.used());
    }
  }
}

Result Trial::call(const Communicator& comm, Stream stream) const {
  reduce_options_.stream = gather_options_.stream = stream;
  comm_ = &comm;
  switch (problem_.collective) {
    case Collective::allreduce: return comm.allreduce(inputs_, outputs_, reduce_options_);
    case Collective::reduce_scatter: return comm.reduce_scatter(inputs_, outputs_, reduce_options_);
    case Collective::allgather: return comm.allgather(inputs_, outputs_, gather_options_);
    default: return comm.broadcast(inputs_, outputs_, problem_.root, {problem_.check_inf, stream});
  }
}

// A part of the output's first `most` elements.
Span Trial::scope_of(const Pair& pair, Scope scope, std::size_t most) const {
  const std::size_t size = std::min(pair.kept.size(), most);
  if (scope == Scope::all || problem_.collective == Collective::reduce_scatter) {
    return {pair.kept.begin, pair.kept.begin + size};
  }
  return {size * rank_ / problem_.ranks, size * (rank_ + 1) / problem_.ranks};
}

Findings Trial::verify(Scope scope) {
  fetch();
  Findings all;
  for (std::size_t i = 0; i < pairs_.size(); ++i) {
    Findings findings;
    problem_.lossy() ? verify_bounds(pairs_[i], scope, findings)
                     : verify_values(pairs_[i], scope, findings);
    verify_surroundings(pairs_[i], findings);
    if (findings.mismatches > 0 && pairs_.size() > 1) {
      findings.first = "buffer " + std::to_string(i) + ", " + findings.first;
    }
    all.merge(findings);
  }
  return all;
}

void Trial::verify_values(Pair& pair, Scope scope, Findings& findings) const {
  const DType dtype = pair.data.spec().out;
  const Span span = scope_of(pair, scope, pair.data.spec().period);
  for (std::size_t i = span.begin + pair.share.size(); scope == Scope::share && i < span.end; ++i) {
    pair.share.push_back(pair.data.expected(i));
  }
  for (std::size_t i = span.begin; i < span.end; ++i) {
    const Rounded expected =
        scope == Scope::share ? pair.share[i - span.begin] : pair.data.expected(i);
    findings.expects_flag = findings.expects_flag || expected.flagged;
    compare(dtype, i - pair.kept.begin, pair.code_at(i), expected.code, findings);
  }
  findings.compared += span.size();

  // Every later period must repeat the first.
  const std::size_t width = size_of(dtype);
  const std::size_t period = std::min(pair.kept.size(), pair.data.spec().period);
  for_each_repeat(pair.kept.size(), period, [&](std::size_t first, std::size_t count) {
    if (first == 0 || std::memcmp(pair.output + first * width, pair.output, count * width) == 0)
      return;
    for (std::size_t i = first; i < first + count; ++i) {
      compare(dtype, i, load(pair.output, i, width), pair.data.expected(pair.kept.begin + i).code,
              findings);
    }
  });
}

void Trial::verify_bounds(Pair& pair, Scope scope, Findings& findings) const {
  Senders senders = senders_of(*comm_);
  if (!pair.bound || pair.bound->senders() != senders)
    pair.bound.emplace(problem_, pair.data.spec(), std::move(senders));
  const Span span = scope_of(pair, scope, pair.kept.size());
  for (std::size_t i = span.begin; i < span.end;) {
    const Span block = pair.bound->block_at(i);
    const BlockBounds& bounds = pair.bound->bounds(block);
    findings.expects_flag = findings.expects_flag || bounds.must_flag;
    findings.allows_flag = findings.allows_flag || bounds.elements.empty();
    for (; !bounds.elements.empty() && i < std::min(block.end, span.end); ++i)
      findings.add_bounded(pair.data.spec().out, i - pair.kept.begin, pair.code_at(i),
                           bounds.elements[i - block.begin]);
    i = block.end;
  }
}

void Trial::verify_surroundings(const Pair& pair, Findings& findings) {
  for (const Region& region : pair.regions) {
    if (std::count(region.data - kGuard, region.data, kGuardByte) != kGuard) {
      findings.add_fault("the guard bytes before a buffer were overwritten");
    }
    const std::byte* end = region.data + region.bytes;
    if (std::count(end, end + kGuard, kGuardByte) != kGuard) {
      findings.add_fault("the guard bytes after a buffer were overwritten");
    }
  }
  // The input must be as it was, wherever it is not also the output.
  const std::size_t width = size_of(pair.data.spec().in);
  const std::size_t period = pair.pristine.size() / width;
  const Span written = pair.regions.size() == 1 ? pair.kept : Span{};
  for_each_repeat(pair.given.size(), period, [&](std::size_t first, std::size_t count) {
    const std::size_t begin = pair.given.begin + first;
    const auto intact = [&](std::size_t from, std::size_t to) {
      return from == to || std::memcmp(pair.input + (first + from) * width,
                                       &pair.pristine[from * width], (to - from) * width) == 0;
    };
    const auto within = [&](std::size_t position) {
      return std::clamp(position, begin, begin + count) - begin;
    };
    if (!intact(0, within(written.begin)) || !intact(within(written.end), count)) {
      findings.add_fault("the input was overwritten");
    }
  });
}

std::uint64_t Trial::hash() const {
  std::uint64_t hash = 0;
  if (problem_.collective == Collective::reduce_scatter) return hash;
  for (const Pair& pair : pairs_) {
    hash =
        XXH3_64bits_withSeed(pair.output, pair.kept.size() * size_of(pair.data.spec().out), hash);
  }
  return hash;
}

}  // namespace mpx::oracle
