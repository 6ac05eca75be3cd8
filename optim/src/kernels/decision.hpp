// How a step is decided, and what a device needs to do that by itself.
#pragma once

#include "comm/request.hpp"
#include "kernels/coefficients.hpp"
#include "kernels/exact_sum.hpp"
#include "scaler/norm.hpp"
#include "scaler/scaler_state.hpp"

namespace mpx::detail {

struct Judgement {
  bool found_inf = false;
  float norm = 0;
  float clip = 1;
};

// From the findings of all ranks. `other_squares` are of the parameters that are not in the norm.
MPX_SHARED Judgement judge(bool found_inf, double norm, double other_squares, double max_norm) {
  constexpr double kLargestNorm = 0x1p63;
  const auto rounded = static_cast<float>(norm);
  const float clip = clip_factor(rounded, max_norm);
  // No element is larger than a norm that it is part of.
  const bool fits =
      double{rounded} * clip < kLargestNorm && std::sqrt(other_squares) * clip < kLargestNorm;
  return {found_inf || !fits, rounded, clip};
}

// From each rank's part(rank), and the total of their exact sums.
template <class Part>
MPX_SHARED double whole_norm(std::size_t ranks, const Part& part, double exact, double norm_type) {
  return combine_norms(
      exact == 0 ? ranks : ranks + 1,
      [&](std::size_t i) {
        return i < ranks ? part(i) : PartialNorm{1, exact};
      },
      norm_type);
}

MPX_SHARED bool is_lr_factor(float factor) { return factor >= 0 && std::isfinite(factor); }

// A verdict is a StatusData. Its flag is raised unless the step is applied, its sum of squares is
// the norm, and its epoch has these bits.
inline constexpr std::uint32_t kAtFloor = 1;
inline constexpr std::uint32_t kDiverged = 2;
inline constexpr std::uint32_t kBadLrFactor = 4;
inline constexpr std::uint32_t kUnequalLrFactors = 8;

// What a rank measures of its shard, where the reduction's own sum of squares is not enough.
struct ShardSums {
  double first = 0;  // These two are queue_norm()'s.
  double second = 0;
  double other_squares = 0;
  ExactSum exact = {};  // After accumulate(), in place of the 1-norm's or the 2-norm's sum.
};

// The first kernel of a step whose loss scale is on the device. All pointers in this and the
// following structs are device pointers.
struct Opening {
  const ScalerState* scaler = nullptr;
  double divisor = 1;               // Of the mean.
  ScaleFactors* factors = nullptr;  // It writes these,
  StatusData* status = nullptr;     // and zeroes this, unless it is null.
};

// What the ranks have reported, each in rank order. The last two may be null.
struct Reports {
  std::size_t count = 0;
  StatusData* statuses = nullptr;
  ShardSums* sums = nullptr;
  float* lr_factors = nullptr;
};

// The kernel between the reduction and the update. It gives the verdict and ends the scaler's step.
// Then, unless the step is skipped, it counts it for each parameter and makes its coefficients.
struct Decision {
  Reports reports;
  const StatusData* own = nullptr;  // It may have failed since it was reported.
  double norm_type = 2;
  double max_norm = 0;
  ScalerState* scaler = nullptr;  // Or null.
  StatusData* verdict = nullptr;
  float* clip = nullptr;
  std::int64_t* steps = nullptr;  // These two are by parameter.
  Coefficients* coefficients = nullptr;
};

struct SteppedParameter {
  std::size_t index;
  std::uint64_t seed;
  Hyperparameters hyperparameters;
};

}  // namespace mpx::detail
