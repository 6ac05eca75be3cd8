// What the command line asks for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "mpx/adamw_options.hpp"
#include "mpx/options.hpp"
#include "oracle/problem.hpp"
#include "oracle/suite.hpp"
#include "step/shapes.hpp"

namespace mpx::bench {

// How the ranks' times become one. The values are those of nccl-tests' --average.
enum class Average : std::uint8_t { first_rank = 0, mean = 1, min = 2, max = 3 };

struct Schedule {
  int iterations = 20;
  int warmups = 5;
  Average average = Average::mean;
};

// Empty where one is not wanted.
struct ResultPaths {
  std::string json;  // Or "-".
  std::string page;
  std::string baseline;  // An input, so it must differ from the two above.
};

struct Floors {
  int ranks = 0;
  int hosts = 0;
  double busbw = 0;
  double baseline_share = 0.8;
};

// The types and op of one run over all sizes.
struct Series {
  DType dtype;
  DType accum;
  DType out;
  Op op;
  Wire wire = Wire::exact;
};

struct SweepSettings {
  oracle::Collective collective = oracle::Collective::allreduce;
  std::vector<Series> series;
  std::vector<std::size_t> sizes;
  int root = 0;
  Schedule schedule;
  int checks = 1;
  bool compare = false;
  bool gaussian = false;
  int least_calls = 1;  // In a sample.
  int cycles = 1;       // 0 is for ever.
  int blocking = 0;
  int cpu_time = 0;
  std::string steps;  // The sizes, in the words of nccl-tests.
  Floors floors;
  CommOptions comm;
  std::set<std::string> left_out;  // Why combinations that were named do not exist.
};

// Whose allreduce is checked.
enum class Impl : std::uint8_t { mpx, mpi, nccl };

struct CheckSettings {
  Impl impl = Impl::mpx;
  bool locate = false;
  double slow_ratio = 2;
  std::vector<oracle::Case> cases;
  std::vector<std::optional<Algorithm>> algorithms;  // Unset means MPX_ALGORITHM.
  std::uint64_t iterations = 1;
  std::uint64_t seed = 0;
  double duration = 0;  // In seconds.
  std::optional<bool> progress;
  Floors floors;
  // A damaged compressed message would end the run instead of being counted and located.
  CommOptions comm = {.compress = Compress::off};
  std::set<std::string> left_out;  // Why combinations that were named do not exist.
};

struct ReplaySettings {
  std::vector<std::string> files;  // By rank.
  std::vector<DType> dtypes = {DType::fp32, DType::bf16, DType::fp16, DType::e4m3fn, DType::e5m2};
  std::vector<oracle::Case> cases;
  Op op = Op::sum;
  double loss_scale = 1;
  int worst = 3;                                   // How many tensors are named.
  CommOptions comm = {.compress = Compress::off};  // For repeatable byte counts.
};

struct StepSettings {
  std::vector<Shapes> models;
  DType dtype = DType::bf16;
  StateFormat state = StateFormat::fp8;
  Schedule schedule;
  std::string checkpoint;  // A directory to save in and load from, or empty.
  CommOptions comm;
};

}  // namespace mpx::bench
