#pragma once

#include <vector>

#include "oracle/suite.hpp"

namespace mpx::test {

// The oracle's suite for each collective, in types of each width.
inline std::vector<oracle::Problem> peer_problems(int ranks, std::size_t largest_bytes) {
  constexpr std::array kTypes = {DType::bf16, DType::e4m3fn, DType::fp32, DType::fp16, DType::e5m2};
  std::vector<oracle::Problem> problems;
  for (const oracle::Collective collective : oracle::all_collectives()) {
    const DType dtype = kTypes[(ranks + static_cast<int>(collective)) % kTypes.size()];
    for (oracle::Problem& problem :
         oracle::suite({collective, dtype}, ranks, ranks, largest_bytes)) {
      problem.memory = Memory::device;
      problems.push_back(problem);
    }
  }
  return problems;
}

}  // namespace mpx::test
