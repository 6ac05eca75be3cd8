#include "cuda/queue.hpp"

#include <algorithm>

#include "reduce/cuda/runtime.hpp"

namespace mpx::detail::gpu {

void Footprint::clear() {
  reads_.clear();
  writes_.clear();
  additions_.clear();
}

Footprint& Footprint::add(Ranges& ranges, const void* data, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  if (data != nullptr) ranges.push_back({begin, begin + bytes});
  return *this;
}

bool Footprint::meet(const Ranges& a, const Ranges& b) {
  return std::any_of(a.begin(), a.end(), [&](const Range& x) {
    return std::any_of(b.begin(), b.end(),
                       [&](const Range& y) { return x.begin < y.end && y.begin < x.end; });
  });
}

bool Footprint::clashes_with(const Footprint& other) const {
  return meet(writes_, other.writes_) || meet(writes_, other.reads_) ||
         meet(writes_, other.additions_) || meet(reads_, other.writes_) ||
         meet(reads_, other.additions_) || meet(additions_, other.writes_) ||
         meet(additions_, other.reads_);
}

void Footprint::include(const Footprint& other) {
  reads_.insert(reads_.end(), other.reads_.begin(), other.reads_.end());
  writes_.insert(writes_.end(), other.writes_.begin(), other.writes_.end());
  additions_.insert(additions_.end(), other.additions_.begin(), other.additions_.end());
}

Footprint& LaunchQueue::describe() {
  next_.clear();
  return next_;
}

void LaunchQueue::admit(bool fits, Stream stream) {
  if (!fits || stream.handle != stream_.handle || guard_changes_ || next_.clashes_with(waiting_) ||
      next_.clashes_with(chores_))
    flush();
  stream_ = stream;
  waiting_.include(next_);
}

void LaunchQueue::add(Move job, Stream stream) {
  if (!job.is_chore()) {
    admit(!moves_.table.full(), stream);
    return moves_.table.add(job, tiles_of(job.bytes, kMoveTile));
  }
  if (moves_.table.full() || stream.handle != stream_.handle || next_.clashes_with(waiting_))
    flush();
  stream_ = stream;
  if (moves_.waves == 0 || next_.clashes_with(last_wave_)) {
    ++moves_.waves;
    last_wave_.clear();
  }
  last_wave_.include(next_);
  chores_.include(next_);
  guard_changes_ = guard_changes_ || job.listen || job.next_epoch;
  job.wave = moves_.waves;
  moves_.table.add(job, 0);
}

template <class Batch>
void LaunchQueue::admit(Batch& batch, bool alike, Sum& job, std::span<const SourceRun> runs,
                        StatusData* status, Stream stream) {
  const bool has_room = !batch.table.full() && batch.run_count + runs.size() <= batch.runs.size();
  admit(batch.table.count == 0 || (alike && batch.status == status && has_room), stream);
  if (batch.table.count == 0) {
    batch.guard = guard();
    batch.status = status;
    batch.run_count = 0;
  }
  job.first_run = static_cast<std::uint8_t>(batch.run_count);
  job.runs = static_cast<std::uint8_t>(runs.size());
  for (const SourceRun& run : runs) batch.runs.at(batch.run_count++) = run;
}

void LaunchQueue::add(Sum job, std::span<const SourceRun> runs, const FusedSum* fused,
                      StatusData* status, Partials* partials, Stream stream) {
  Sums& sums = fused != nullptr ? fused_sums_ : tree_sums_;
  admit(sums, fused == nullptr || fused == fused_, job, runs, status, stream);
  if (fused != nullptr) fused_ = fused;
  if (partials != nullptr || sums.table.count == 0) sums.partials = partials;
  sums.table.add(job, tiles_of(job.count, fused != nullptr ? fused->tile : kTreeTile));
}

void LaunchQueue::add(Compress job, std::span<const SourceRun> runs, StatusData* status,
                      Stream stream) {
  admit(compressions_, /*alike=*/true, job.sum, runs, status, stream);
  compressions_.table.add(job, tiles_of(job.sum.count, kTreeTile));
}

void LaunchQueue::add(const Measurement& measurement, const SourceRun& source, Partials* partials,
                      Stream stream) {
  const bool alike = measures_.power == measurement.power && measures_.unit == measurement.unit &&
                     measures_.total == measurement.total;
  admit(measures_.table.count == 0 || (alike && !measures_.table.full()), stream);
  measures_.power = measurement.power;
  measures_.unit = measurement.unit;
  measures_.total = measurement.total;
  measures_.partials = partials;
  measures_.table.add({source, measurement.count},
                      tiles_of(measurement.count, kThreads * kPassElements));
}

void LaunchQueue::flush() {
  // Whatever happens, no job is left for a later call to launch.
  const auto empty = [](LaunchQueue* queue) {
    queue->moves_.table.count = queue->measures_.table.count = queue->compressions_.table.count = 0;
    queue->fused_sums_.table.count = queue->tree_sums_.table.count = 0;
    queue->waiting_.clear();
    queue->chores_.clear();
    queue->moves_.waves = 0;
    queue->guard_changes_ = false;
  };
  const std::unique_ptr<LaunchQueue, decltype(empty)> emptied(this, empty);
  if (moves_.table.count + fused_sums_.table.count + tree_sums_.table.count +
          compressions_.table.count + measures_.table.count ==
      0)
    return;

  const OnDevice on(device_);
  const auto launch = [&](const Kernel& kernel, const auto& parameter, const Partials* partials) {
    kernel.launch(&parameter, parameter.table.tiles(), stream_, kThreads,
                  partials != nullptr ? Partials::kMostBlocks : kMostBlocks);
  };
  // The large kernels go first, and run while the host launches the others.
  if (fused_ != nullptr) launch(fused_->kernel, fused_sums_, fused_sums_.partials);
  launch(tree_kernel(), tree_sums_, tree_sums_.partials);
  launch(compress_kernel(), compressions_, nullptr);
  launch(measure_kernel(measures_.power), measures_, measures_.partials);
  move_kernel().launch(&moves_, std::max<std::uint64_t>(moves_.table.tiles(), moves_.waves != 0),
                       stream_);
}

}  // namespace mpx::detail::gpu
