#pragma once

#include <vector>

#include "cuda/queue.hpp"

namespace mpx::detail::gpu {

SourceRun run_of(const Source& source);

// Turns reductions into jobs: for a fused kernel as far as one fits, and the rest for the tree.
class SumPlanner {
 public:
  explicit SumPlanner(LaunchQueue& queue) : queue_(queue) {}

  // `partials` is null unless it sums squares.
  void add(const Reduction& reduction, Partials* partials, Stream stream);
  void add(const Conversion& conversion, Stream stream);
  void add(const Compression& compression, Stream stream);

 private:
  void take_sources(std::span<const Source> sources);
  [[nodiscard]] const FusedSum* find_fused(const Sum& job) const;
  Footprint& describe(std::size_t count, StatusData* status);
  void plan(Sum job, StatusData* status, Partials* partials, Stream stream);
  void enqueue(const Sum& job, const FusedSum* fused, StatusData* status, Partials* partials,
               Stream stream);

  LaunchQueue& queue_;
  std::vector<SourceRun> runs_;
};

}  // namespace mpx::detail::gpu
