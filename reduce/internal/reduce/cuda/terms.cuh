// The terms of a sum, and their tree where they all fit in registers.
#pragma once

#include "reduce/cuda/grid.cuh"
#include "reduce/cuda/sum.hpp"
#include "reduce/cuda/values.cuh"

namespace mpx::detail::gpu {

// Of the source that lies `offset` bytes after the run's first. A peer may have written the
// weight while this kernel ran, so it is not read through the non-coherent cache.
MPX_LANE float weight_of(const SourceRun& run, std::size_t offset = 0) {
  if (run.weight_at == nullptr) return run.weight;
  return __ldca(
      reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(run.weight_at) + offset));
}

MPX_LANE float factor_of(const Sum& sum) {
  return sum.factor_at != nullptr ? __ldg(sum.factor_at) : sum.factor;
}

// The contract's tree over the sources from kFirst on, of which `sources` exist in all.
template <DType In, std::size_t kFirst, std::size_t kSize, std::size_t kSources>
MPX_LANE auto subtree(const std::array<Words<kVectorBytes>, kSources>& vectors,
                      const Values<kSources>& weights, unsigned sources) {
  constexpr std::size_t kElements = kVectorBytes / kWidthOf<In>;
  if constexpr (kSize == 1) {
    return times(widen<In, kElements>(vectors[kFirst]), weights[kFirst]);
  } else {
    Values<kElements> sum = subtree<In, kFirst, kSize / 2>(vectors, weights, sources);
    if (kFirst + kSize / 2 >= sources) return sum;
    const auto right = subtree<In, kFirst + kSize / 2, kSize / 2>(vectors, weights, sources);
#pragma unroll
    for (std::size_t i = 0; i < kElements; ++i) sum[i] = Add(sum[i], right[i]);
    return sum;
  }
}

}  // namespace mpx::detail::gpu
