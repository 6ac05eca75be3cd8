// The parameters of this folder's kernels, and the kernels themselves.
#pragma once

#include <span>

#include "reduce/cuda/sum.hpp"
#include "reduce/device_kernels.hpp"

namespace mpx::detail::gpu {

// move.cu: copies, and the chores on a status that travel with them. A chore has no tiles. One
// block does them all, a thread each, in waves. So chores that depend on each other can share a
// launch.

inline constexpr std::size_t kMoveTile = std::size_t{kThreads} * 4 * 16;  // In bytes.

struct Move {
  enum Kind : std::uint8_t { copy, guarded_copy, zero, store, merge, add, tick };

  Kind kind = copy;
  bool listen = false;  // These two are a Tick's.
  bool next_epoch = false;
  std::uint8_t wave = 0;   // From 1 on, if it is a chore.
  std::uint32_t word = 0;  // What is stored, or a Tick's number.
  std::byte* to = nullptr;
  std::byte* also_to = nullptr;
  const std::byte* from = nullptr;
  const StatusData* if_flagged = nullptr;  // A copy may depend on this.
  std::uint64_t bytes = 0;                 // Or a Tick's tag.

  [[nodiscard]] bool is_chore() const {
    return kind > zero || (kind != guarded_copy && bytes <= sizeof(StatusData));
  }
};

struct Moves {
  StatusData* guard = nullptr;
  std::uint8_t waves = 0;
  JobTable<Move, 72> table;
};

Kernel move_kernel();

// sum.cu and tree.cu: reductions and conversions.

using SourceRuns = std::array<SourceRun, 80>;
static_assert(kMostScatteredSources <= std::tuple_size_v<SourceRuns>);

struct Sums {
  const StatusData* guard = nullptr;
  StatusData* status = nullptr;
  Partials* partials = nullptr;  // Null unless a job sums squares.
  std::uint32_t run_count = 0;
  JobTable<Sum, 26> table;
  SourceRuns runs;
};

// A kernel for the common case: a sum in fp32 of sources of one type and level, each a run of its
// own, whose pointers are all aligned to 16 bytes. A count is a multiple of 16 bytes of the input.
struct FusedSum {
  DType in;
  DType out;
  std::size_t most_sources;
  std::size_t tile;
  Kernel kernel;
};
inline constexpr std::size_t kMostFusedSources = 8;
// Those for fewer sources come first. Only those with fp32 outputs sum squares.
std::span<const FusedSum> fused_sums();

// The kernel for everything else.
inline constexpr std::size_t kTreeTile = std::size_t{kThreads} * kRun;
Kernel tree_kernel();

// compress.cu: a Compression, in tiles of kTreeTile.

struct Compress {
  Sum sum;  // Into fp32, with no sinks.
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;
  std::byte* sink = nullptr;
  Residuals residuals = {};
  float late = 1;
  DType wire = DType::fp32;
  Scaling scaling = Scaling::none;
  DType out = DType::fp32;
  std::uint8_t out_width = sizeof(float);
};

struct Compressions {
  const StatusData* guard = nullptr;
  StatusData* status = nullptr;
  std::uint32_t run_count = 0;
  JobTable<Compress, 12> table;
  SourceRuns runs;
};

Kernel compress_kernel();

// measure.cu and blocks.cu: passes over one source. A tile has this many elements for each thread.

inline constexpr std::size_t kPassElements = 32;

struct Measure {
  SourceRun source;
  std::uint64_t count = 0;
};

struct Measures {
  double power = 2;
  const double* unit = nullptr;
  double* total = nullptr;
  Partials* partials = nullptr;
  JobTable<Measure, 80> table;
};

Kernel measure_kernel(double power);

struct Pass {
  SourceRun source;  // In a decoding, the codes.
  std::uint64_t count = 0;
  std::byte* sink = nullptr;
  DType out = DType::fp32;
  std::uint8_t out_width = sizeof(float);
  StatusData* status = nullptr;
  // Of a saturation:
  float scale = 1;
  float largest = 0;
  float* amax = nullptr;
  // Of an encoding or a decoding:
  BlockFormat format = {};
  std::byte* scales = nullptr;
};

Kernel saturate_kernel();
Kernel encode_kernel();
Kernel decode_kernel();

// checksum.cu

inline constexpr std::size_t kChecksumTile = 4 * kMoveTile;  // In bytes.

struct Checksum {
  const std::byte* data = nullptr;
  std::uint64_t bytes = 0;
  std::uint64_t* total = nullptr;
};

Kernel checksum_kernel();

}  // namespace mpx::detail::gpu
