#include "cuda/sum_planner.hpp"

#include <algorithm>
#include <bit>
#include <limits>

namespace mpx::detail::gpu {
namespace {

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

bool is_aligned(const void* pointer) { return address(pointer) % kVectorBytes == 0; }

// Adds `next` to the end of `run`, if it lies there.
bool extend(SourceRun& run, const SourceRun& next) {
  const std::uintptr_t offset = address(next.data) - address(run.data);
  const std::uintptr_t stride = run.count == 1 ? offset : run.stride;
  const bool weights_follow = run.weight_at == nullptr
                                  ? next.weight_at == nullptr && std::bit_cast<int>(next.weight) ==
                                                                     std::bit_cast<int>(run.weight)
                                  : address(next.weight_at) - address(run.weight_at) == offset;
  if (!weights_follow || next.dtype != run.dtype || next.level != run.level ||
      next.scaling != run.scaling || stride > std::numeric_limits<std::uint32_t>::max() ||
      offset != stride * run.count)
    return false;
  run.stride = static_cast<std::uint32_t>(stride);
  ++run.count;
  return true;
}

Sum job_for(DType out, const Sinks& sinks, std::size_t count) {
  return {.sinks = {static_cast<std::byte*>(sinks[0]), static_cast<std::byte*>(sinks[1])},
          .count = count,
          .out = out,
          .out_width = static_cast<std::uint8_t>(width(out))};
}

}  // namespace

SourceRun run_of(const Source& source) {
  return {.data = static_cast<const std::byte*>(source.data),
          .weight_at = source.scales != nullptr ? reinterpret_cast<const float*>(source.scales)
                                                : source.multiplier.pointer(),
          .weight = source.multiplier.value(),
          .dtype = source.dtype,
          .width = static_cast<std::uint8_t>(width(source.dtype)),
          .level = static_cast<std::uint8_t>(source.level),
          .scaling = scaling_of(source.scales, source.scale)};
}

void SumPlanner::add(const Reduction& reduction, Partials* partials, Stream stream) {
  take_sources(reduction.sources);
  Sum job = job_for(reduction.out, reduction.sinks, reduction.count);
  job.factor = reduction.factor;
  job.factor_at = reduction.factor_at;
  job.op = reduction.op == Op::mean ? Op::sum : reduction.op;
  job.accum = reduction.accum;
  job.sum_squares = reduction.sum_squares;
  plan(job, reduction.status, partials, stream);
}

void SumPlanner::add(const Conversion& conversion, Stream stream) {
  take_sources({&conversion.source, 1});
  Sum job = job_for(conversion.out, conversion.sinks, conversion.count);
  const SourceRun& source = runs_[0];
  job.may_copy = source.dtype == job.out && (source.weight_at != nullptr || source.weight == 1);
  job.check_inf = conversion.check_inf && !is_integer(job.out);
  plan(job, conversion.status, nullptr, stream);
}

void SumPlanner::add(const Compression& compression, Stream stream) {
  const auto& [sum, to, late, residuals] = compression;
  if (sum.count == 0) return;
  take_sources(sum.sources);
  Compress job = {.sum = job_for(DType::fp32, {}, sum.count),
                  .codes = to.codes,
                  .scales = to.scales,
                  .sink = static_cast<std::byte*>(sum.sinks[0]),
                  .residuals = residuals,
                  .late = late,
                  .wire = to.format.dtype,
                  .scaling = scaling_of(to.scales, to.format.scale),
                  .out = sum.out,
                  .out_width = static_cast<std::uint8_t>(width(sum.out))};
  job.sum.factor = sum.factor;
  job.sum.accum = sum.accum;
  describe(sum.count, sum.status)
      .writes(job.codes, sum.count * width(job.wire))
      .writes(job.scales, scale_bytes(to.format, sum.count))
      .writes(job.sink, sum.count * job.out_width)
      .writes(residuals.now, sum.count * sizeof(float))
      .writes(residuals.before, sum.count * sizeof(float));
  queue_.add(job, runs_, sum.status, stream);
}

// The footprint of a job on the sources, without what it writes.
Footprint& SumPlanner::describe(std::size_t count, StatusData* status) {
  Footprint& footprint = queue_.describe().adds_to(status, sizeof *status);
  for (const SourceRun& run : runs_) {
    const std::size_t span = std::size_t{run.stride} * (run.count - 1);
    const std::size_t weights = run.scaling == Scaling::none
                                    ? sizeof(float)
                                    : scale_bytes(wire_blocks(run.dtype, run.scaling), count);
    footprint.reads(run.data, span + count * run.width).reads(run.weight_at, span + weights);
  }
  return footprint;
}

void SumPlanner::take_sources(std::span<const Source> sources) {
  runs_.clear();
  for (const Source& source : sources) {
    const SourceRun run = run_of(source);
    if (sources.size() <= kMostFusedSources || runs_.empty() || !extend(runs_.back(), run))
      runs_.push_back(run);
  }
}

const FusedSum* SumPlanner::find_fused(const Sum& job) const {
  const SourceRun& first = runs_[0];
  const auto fits = [&](const SourceRun& run) {
    return run.count == 1 && run.dtype == first.dtype && run.level == first.level &&
           run.scaling == Scaling::none && is_aligned(run.data);
  };
  if (job.op != Op::sum || job.accum != DType::fp32 || job.may_copy ||
      (job.sum_squares && job.out != DType::fp32) || !is_aligned(job.sinks[0]) ||
      !is_aligned(job.sinks[1]) || !std::all_of(runs_.begin(), runs_.end(), fits))
    return nullptr;
  for (const FusedSum& fused : fused_sums()) {
    if (fused.in == first.dtype && fused.out == job.out && runs_.size() <= fused.most_sources)
      return &fused;
  }
  return nullptr;
}

void SumPlanner::plan(Sum job, StatusData* status, Partials* partials, Stream stream) {
  if (const FusedSum* fused = find_fused(job)) {
    const std::size_t rest = job.count % (kVectorBytes / width(fused->in));
    job.count -= rest;
    enqueue(job, fused, status, partials, stream);
    for (SourceRun& run : runs_) run.data += job.count * run.width;
    for (std::byte*& sink : job.sinks) {
      if (sink != nullptr) sink += job.count * job.out_width;
    }
    job.count = rest;
  }
  enqueue(job, nullptr, status, partials, stream);
}

void SumPlanner::enqueue(const Sum& job, const FusedSum* fused, StatusData* status,
                         Partials* partials, Stream stream) {
  if (job.count == 0) return;
  Footprint& footprint = describe(job.count, status);
  for (const std::byte* sink : job.sinks) footprint.writes(sink, job.count * job.out_width);
  queue_.add(job, runs_, fused, status, partials, stream);
}

}  // namespace mpx::detail::gpu
