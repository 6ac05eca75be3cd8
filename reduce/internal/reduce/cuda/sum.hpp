// The parameters that describe a sum to a kernel.
#pragma once

#include "reduce/cuda/launch.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail::gpu {

inline constexpr std::size_t kVectorBytes = 16;  // The widest load.

// A sum over a whole grid goes through here, in an order that is the same in every run.
struct Partials {
  static constexpr unsigned kMostBlocks = 8192;

  std::array<double, kMostBlocks> of_blocks;
  unsigned arrived;  // It is 0 between kernels.
};

enum class Scaling : std::uint8_t { none, amax, mx };

constexpr Scaling scaling_of(const std::byte* scales, BlockScale scale) {
  if (scales == nullptr) return Scaling::none;
  return scale == BlockScale::amax ? Scaling::amax : Scaling::mx;
}

constexpr BlockFormat wire_blocks(DType codes, Scaling scaling) {
  return detail::wire_blocks(codes, scaling == Scaling::amax ? BlockScale::amax : BlockScale::mx);
}

// Sources that lie `stride` bytes apart, as their multipliers do if those are pointers.
struct SourceRun {
  const std::byte* data = nullptr;
  const float* weight_at = nullptr;  // Or the scales of a wire's blocks.
  std::uint32_t stride = 0;
  float weight = 1;
  std::uint32_t count = 1;
  DType dtype = DType::fp32;
  std::uint8_t width = sizeof(float);
  std::uint8_t level = 0;
  Scaling scaling = Scaling::none;
};

struct Sum {
  std::array<std::byte*, 2> sinks = {};
  std::uint64_t count = 0;
  const float* factor_at = nullptr;
  float factor = 1;
  std::uint8_t first_run = 0;
  std::uint8_t runs = 0;
  Op op = Op::sum;
  DType accum = DType::fp32;
  DType out = DType::fp32;
  std::uint8_t out_width = sizeof(float);
  bool sum_squares = false;
  // Within one dtype, a conversion copies the bits if its multiplier turns out to be 1.
  bool may_copy = false;
  bool check_inf = false;
};

}  // namespace mpx::detail::gpu
