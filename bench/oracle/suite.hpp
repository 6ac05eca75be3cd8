// The problems that put one combination of collective and types to the test.
#pragma once

#include <vector>

#include "oracle/problem.hpp"

namespace mpx::oracle {

struct Case {
  Collective collective = Collective::allreduce;
  DType dtype = DType::fp32;
  DType accum = DType::fp32;  // fp32 where nothing is summed.
  Wire wire = Wire::exact;
};

// Every pattern of data at awkward sizes up to about `largest_bytes`, with each op, output type,
// multiplier, placement, unequal slices and lists among them. The seed varies all of these.
std::vector<Problem> suite(const Case& subject, int ranks, std::uint64_t seed,
                           std::size_t largest_bytes);

// Those that another library's allreduce can run: sums of one buffer of uniform data.
std::vector<Problem> plain_sums(const Case& subject, int ranks, std::uint64_t seed,
                                std::size_t largest_bytes);

}  // namespace mpx::oracle
