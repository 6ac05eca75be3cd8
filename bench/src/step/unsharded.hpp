#pragma once

#include <array>
#include <chrono>
#include <cstdint>

#include "data/array.hpp"
#include "job/job.hpp"
#include "mpx/adamw.hpp"

namespace mpx::bench {

// The usual step without mpx: MPI or NCCL sums the gradients in their own type, and every rank
// takes their norm and runs a fused fp32 AdamW on all the parameters. They are one flat array,
// which suits it.
class UnshardedAdamW {
 public:
  // The weights and the gradients have one dtype: fp32, bf16 or fp16.
  UnshardedAdamW(const Array& weights, const Array& gradients, const AdamWOptions& options,
                 Job& job);

  // Collective. The gradients are overwritten, `bucket_bytes` per allreduce. It waits for a GPU
  // once, for the norm.
  void step(float loss_scale, std::size_t bucket_bytes);
  // Of the last step. `agree` is the time of the norm.
  [[nodiscard]] StepTimes times() const;

  [[nodiscard]] std::int64_t steps() const { return steps_; }

  [[nodiscard]] AdamWMemory memory() const;

 private:
  void mark(std::size_t edge);
  double squares_of_gradients();

  Array weights_;
  Array gradients_;
  AdamWOptions options_;
  Gpu* gpu_;
  NcclPeer* nccl_;
  int ranks_;
  Array master_;
  Array first_;
  Array second_;
  Array total_;  // Room for one double.
  std::int64_t steps_ = 0;
  // The edges of the three phases, on the host's clock or the GPU's.
  std::array<std::chrono::steady_clock::time_point, 4> host_marks_;
  std::array<std::size_t, 4> gpu_marks_ = {};
};

}  // namespace mpx::bench
