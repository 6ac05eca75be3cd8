#pragma once

#include <cstdint>

#include "array.hpp"
#include "mpx/adamw.hpp"

namespace mpx::bench {

// The usual step without mpx: MPI sums the gradients in their own type, and every rank takes their
// norm and runs a fused fp32 AdamW on all the parameters. They are one flat array, which suits it.
class UnshardedAdamW {
 public:
  // The weights and the gradients have one dtype: fp32, bf16 or fp16.
  UnshardedAdamW(const Array& weights, const Array& gradients, const AdamWOptions& options,
                 int ranks);

  // Collective. The gradients are overwritten, `bucket_bytes` an allreduce. `agree` is the time of
  // the norm.
  StepTimes step(float loss_scale, std::size_t bucket_bytes);

  [[nodiscard]] std::int64_t steps() const { return steps_; }

  [[nodiscard]] AdamWMemory memory() const;

 private:
  Array weights_;
  Array gradients_;
  AdamWOptions options_;
  int ranks_;
  Array master_;
  Array first_;
  Array second_;
  std::int64_t steps_ = 0;
};

}  // namespace mpx::bench
