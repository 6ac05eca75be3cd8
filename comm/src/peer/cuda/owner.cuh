// What an owner makes of a piece: the contract's sum of its terms, or the conversion of one.
#pragma once

#include "peer/launch.hpp"
#include "reduce/cuda/totals.cuh"
#include "reduce/cuda/tree.cuh"

namespace mpx::detail::gpu {

// What a thread has found in its results.
struct Findings {
  bool flagged = false;
  double squares = 0;
};

// Where an owner's results go: to its own output, and to one slot of each peer's region.
struct Readers {
  const PeerLaunch& launch;
  std::byte* output;
  std::size_t slot;

  [[nodiscard]] MPX_LANE std::byte* of(unsigned rank) const {
    return rank == launch.rank ? output : launch.regions[rank] + slot;
  }

  // Each rank starts with itself, so that they do not all write to one at once.
  template <class Visit>
  MPX_LANE void for_each(const Visit& visit) const {
    unsigned rank = launch.rank;
#pragma unroll 1
    do {
      visit(of(rank));
      rank = rank + 1 == launch.shape.ranks ? 0 : rank + 1;
    } while (launch.gathers && rank != launch.rank);
  }
};

// Sums the whole vectors of the terms in registers, and returns how many elements those are.
template <DType In, DType Out>
MPX_LANE unsigned sum_vectors(const SourceRun& terms, const Sum& sum, const Readers& readers,
                              Findings& findings) {
  constexpr unsigned kElements = kVectorBytes / kWidthOf<In>;
  constexpr std::size_t kOutBytes = kElements * kWidthOf<Out>;
  const auto end = static_cast<unsigned>(sum.count / kElements);
  Values<kMostPeers> weights = {};
#pragma unroll
  for (unsigned s = 0; s < kMostPeers; ++s) {
    if (s < terms.count) weights[s] = weight_of(terms, std::size_t{s} * terms.stride);
  }
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < end; at += kThreads) {
    std::array<Words<kVectorBytes>, kMostPeers> vectors = {};
#pragma unroll
    for (unsigned s = 0; s < kMostPeers; ++s) {
      if (s < terms.count)
        vectors[s] = load_words<kVectorBytes>(terms.data + std::size_t{s} * terms.stride +
                                              at * kVectorBytes);
    }
    const auto result =
        times(subtree<In, 0, kMostPeers>(vectors, weights, terms.count), sum.factor);
    const Words<kOutBytes> codes = narrow<Out>(result, findings.flagged);
    readers.for_each([&](std::byte* to) { store_words<kOutBytes>(codes, to + at * kOutBytes); });
    if (Out == DType::fp32 && sum.sum_squares)
      findings.squares = plus_squares(findings.squares, result);
  }
  return end * kElements;
}

// The same if the terms are of one of these types, and the result is of theirs or is fp32.
template <DType In, DType... kOthers>
MPX_LANE unsigned sum_vectors_of(const SourceRun& terms, const Sum& sum, const Readers& readers,
                                 Findings& findings) {
  if (terms.dtype != In) {
    if constexpr (sizeof...(kOthers) > 0)
      return sum_vectors_of<kOthers...>(terms, sum, readers, findings);
  } else if (sum.out == DType::fp32) {
    return sum_vectors<In, DType::fp32>(terms, sum, readers, findings);
  } else if (sum.out == In && !sum.sum_squares) {
    return sum_vectors<In, In>(terms, sum, readers, findings);
  }
  return 0;
}

// All of the block's threads call it. Several terms lie in slots, and so are aligned.
MPX_LANE void sum_piece(const SourceRun& terms, const Sum& sum, const Readers& readers,
                        Findings& findings) {
  using enum DType;
  unsigned done = 0;
  if (terms.count > 1 && sum.op == Op::sum && sum.accum == fp32 &&
      is_aligned<kVectorBytes>(readers.output))
    done = sum_vectors_of<bf16, fp16, fp32, e4m3fn, e5m2>(terms, sum, readers, findings);
#pragma unroll 1
  for (unsigned first = done + threadIdx.x * kRun; first < sum.count; first += kThreads * kRun) {
    const int count = run_count(first, sum.count);
    Run x;
    const AnyRun codes = reduce_run(&terms, sum, first, count, x, findings.flagged);
    readers.for_each([&](std::byte* to) { store_any(codes, to, sum.out_width, first, count); });
    if (sum.sum_squares) findings.squares = plus_squares(findings.squares, x, count);
  }
}

}  // namespace mpx::detail::gpu
