#pragma once

#include <vector>

#include "cuda/jobs.hpp"

namespace mpx::detail::gpu {

// What a job reads and writes.
class Footprint {
 public:
  void clear();
  Footprint& reads(const void* data, std::size_t bytes) { return add(reads_, data, bytes); }
  Footprint& writes(const void* data, std::size_t bytes) { return add(writes_, data, bytes); }
  // For a status or a total, to which jobs may add in any order.
  Footprint& adds_to(const void* data, std::size_t bytes) { return add(additions_, data, bytes); }

  [[nodiscard]] bool clashes_with(const Footprint& other) const;
  void include(const Footprint& other);

 private:
  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
  };
  using Ranges = std::vector<Range>;

  Footprint& add(Ranges& ranges, const void* data, std::size_t bytes);
  static bool meet(const Ranges& a, const Ranges& b);

  Ranges reads_;
  Ranges writes_;
  Ranges additions_;
};

// Holds jobs back until one depends on another, so that independent ones share a launch. A launch
// takes microseconds of the host's time, which is more than the device needs for a small tensor.
class LaunchQueue {
 public:
  explicit LaunchQueue(int device) : device_(device) {}

  void set_guard(StatusData* guard) { moves_.guard = guard; }
  [[nodiscard]] StatusData* guard() const { return moves_.guard; }

  // An empty footprint, in which to describe the next job before it is added.
  Footprint& describe();

  void add(Move job, Stream stream);
  // Without `fused`, it is for the tree kernel. `partials` is null unless it sums squares.
  void add(Sum job, std::span<const SourceRun> runs, const FusedSum* fused, StatusData* status,
           Partials* partials, Stream stream);
  void add(Compress job, std::span<const SourceRun> runs, StatusData* status, Stream stream);
  void add(const Measurement& measurement, const SourceRun& source, Partials* partials,
           Stream stream);

  void flush();

 private:
  // Flushes unless the next job can join those that wait. `fits` is whether its own table takes it.
  void admit(bool fits, Stream stream);

  // Admits a job with sources to `batch`, which takes them. The job itself is still to be added.
  template <class Batch>
  void admit(Batch& batch, bool alike, Sum& job, std::span<const SourceRun> runs,
             StatusData* status, Stream stream);

  int device_;
  Stream stream_;
  Footprint next_;
  Footprint waiting_;  // Of all but the chores.
  Footprint chores_;
  Footprint last_wave_;
  bool guard_changes_ = false;  // A waiting chore writes the guard, which other jobs read.

  Moves moves_;
  const FusedSum* fused_ = nullptr;
  Sums fused_sums_;
  Sums tree_sums_;
  Compressions compressions_;
  Measures measures_;
};

}  // namespace mpx::detail::gpu
