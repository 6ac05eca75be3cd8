#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "mpx/mpx.hpp"

namespace train {

struct Flags {
  bool help = false;
  std::vector<std::string> texts;
  mpx::PrecisionPolicy policy;
  mpx::StateFormat state = mpx::StateFormat::fp8;
  mpx::MasterFormat master = mpx::MasterFormat::fp32;
  mpx::DType grad_shard = mpx::DType::fp32;
  mpx::Wire wire = mpx::Wire::exact;
  bool error_feedback = false;
  int steps = 3000;
  std::optional<int> stop_at;
  int batch = 128;
  std::optional<int> micro_batches;
  double lr = 5e-3;
  double init_scale = 65536;
  std::uint64_t seed = 1;
  std::string checkpoint;
  int every = 250;
};

const char* usage();

// Throws an exception that says what is wrong.
Flags parse_flags(int argc, const char* const* argv);

}  // namespace train
