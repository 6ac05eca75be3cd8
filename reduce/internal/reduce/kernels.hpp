// What the collectives need from one kind of memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "mpx/buffer.hpp"
#include "mpx/op.hpp"
#include "reduce/host/quantizer.hpp"

namespace mpx::detail {

// What kernels have found. It lies in the kernels' own memory, and travels between ranks as bytes.
struct StatusData {
  // The bits of `failed`.
  static constexpr std::uint32_t kBroken = 1;    // A rank gave up, or a message was stale.
  static constexpr std::uint32_t kMismatch = 2;  // The ranks' kernels were of different calls.

  std::uint64_t found_inf = 0;
  double sum_of_squares = 0;  // Of this rank's own results, so merge() leaves it alone.
  // The rest is for devices, whose clear() keeps it. A transfer that was aborted may seem to
  // succeed and deliver old bytes, so merge() marks a failure unless the epochs are equal.
  std::uint32_t failed = 0;
  std::uint32_t epoch = 0;

  constexpr void add(const StatusData& other) {
    found_inf |= other.found_inf;
    sum_of_squares += other.sum_of_squares;
    failed |= other.failed;
  }
};

struct Source {
  const void* data = nullptr;
  DType dtype = DType::fp32;
  Multiplier multiplier = {};
  int level = 0;  // It stands for a subtree of up to 2^level ranks.
  // With scales, it is in the blocks of a wire and has no multiplier. Only a sum reads those.
  BlockScale scale = BlockScale::amax;
  const std::byte* scales = nullptr;
};

inline Source source_of(const ConstBuffer& input) {
  return {input.data, input.dtype, input.multiplier};
}

// On a device, a reduction has at most this many sources. A run of them that lie evenly apart, as
// messages do, counts as one.
inline constexpr std::size_t kMostScatteredSources = 64;

// Where a result is written. Either may be null, and with neither only the status changes. A sink
// is the same bytes as a source or overlaps none.
using Sinks = std::array<void*, 2>;

// The numeric contract's tree over `sources`, which are its subtrees in rank order.
struct Reduction {
  std::span<const Source> sources;
  Op op = Op::sum;            // A mean is a sum here; its divisor is part of `factor`.
  DType accum = DType::fp32;  // From partial_type().
  float factor = 1;
  const float* factor_at = nullptr;  // On a device, it overrides `factor` if set.
  DType out = DType::fp32;
  Sinks sinks = {};
  std::size_t count = 0;
  bool sum_squares = false;  // Add the rounded results' squares to the status, in fp64.
  bool streaming = false;    // As in a Conversion.
  StatusData* status = nullptr;
};

// What earlier roundings have lost, for each element.
struct Residuals {
  float* now = nullptr;               // Null without error feedback.
  float* before = nullptr;            // Gets what `now` held.
  float load = 1;                     // Multiplies a residual as it is read,
  float store = 1;                    // and as it is written.
  const float* factors_at = nullptr;  // On a device, two floats that override those.
};

// A sum on its way to a lossy wire, in one pass. Each operation is one in fp32:
//
//     y        = the sum times its factor, plus residual * load
//     codes    = y, rounded to the wire
//     output   = the codes' value times `late`, rounded to the sum's `out`
//     residual = (y * late - output) * store
//
// The output goes to the sum's first sink, if there is one. Without codes, their value is y.
struct Compression {
  Reduction sum;
  Quantized to = {};  // From wire_blocks(), or a plain float type with null scales.
  float late = 1;
  Residuals residuals = {};
};

// Copies bits within one dtype when the multiplier is 1. Otherwise it rounds once, and flags.
struct Conversion {
  Source source;
  DType out = DType::fp32;
  Sinks sinks = {};
  std::size_t count = 0;
  bool check_inf = false;  // Flag inf and NaN among copied bits too.
  bool streaming = false;  // A hint, which kernels may ignore: the sinks will not be read soon.
  StatusData* status = nullptr;
};

// A part of a norm. It adds the sum of (|x| / unit)^power to `total`, in fp64. With an infinite
// power it raises `total` to the largest |x|, and NaN stays.
struct Measurement {
  Source source;
  std::size_t count = 0;
  double power = 2;
  // In the kernels' memory. Ignored for the powers 1, 2 and infinity, whose sums cannot overflow.
  const double* unit = nullptr;
  double* total = nullptr;
};

// Multiplies by `scale`, limits what was finite to the range of `out`, and rounds. Only inf and NaN
// are flagged. It raises `amax` to the largest magnitude before the scale, and NaN stays.
struct Saturation {
  Source source;
  float scale = 1;
  DType out = DType::e4m3fn;
  void* sink = nullptr;
  std::size_t count = 0;
  float* amax = nullptr;
  StatusData* status = nullptr;
};

// Rounds to the nearest codes, and flags a block with inf or NaN.
struct BlockEncoding {
  Source source;
  Quantized to;
  std::size_t count = 0;
  StatusData* status = nullptr;
};

// Decodes a format with scales. It flags inf, NaN and overflow.
struct BlockDecoding {
  Quantized from;
  DType out = DType::fp32;
  void* sink = nullptr;
  std::size_t count = 0;
  StatusData* status = nullptr;
};

// Allocates, copies and computes in one kind of memory, and knows no ranks.
//
// What takes a stream only queues work, which takes effect in the order given. It copies its
// arguments first, the list of sources too. Work may be held back, to be launched together with
// more, so it is sure to be on its stream only after flush().
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Zeroed, and aligned to 64 bytes.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) = 0;

  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  virtual void copy_if_flagged(void* to, const void* from, std::size_t bytes,
                               const StatusData* status, Stream stream) = 0;
  virtual void store(float* to, Multiplier multiplier, Stream stream) = 0;
  virtual void reduce(const Reduction& reduction, Stream stream) = 0;
  virtual void compress(const Compression& compression, Stream stream) = 0;
  virtual void convert(const Conversion& conversion, Stream stream) = 0;
  virtual void measure(const Measurement& measurement, Stream stream) = 0;
  virtual void saturate(const Saturation& saturation, Stream stream) = 0;
  virtual void encode(const BlockEncoding& encoding, Stream stream) = 0;
  virtual void decode(const BlockDecoding& decoding, Stream stream) = 0;
  // Adds a hash of the buffer's bytes to `total`. Each kind of memory has a function of its own.
  virtual void checksum(std::uint64_t* total, const ConstBuffer& buffer, Stream stream) = 0;

  // Merges in a status that another rank sent, as StatusData describes.
  virtual void merge(StatusData* into, const StatusData* from, Stream stream) = 0;

  virtual void flush() = 0;
  // These flush, and wait for one stream or for all of the device.
  virtual void wait(Stream stream) = 0;
  virtual void wait_for_all() = 0;

  // Copies from and to the host. They have finished when they return, and wait for no stream.
  virtual void upload(void* to, const void* from, std::size_t bytes) = 0;
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;
};

// The kernels of host memory. They have finished when they return, and any thread may call them.
Kernels& host_kernels();

}  // namespace mpx::detail
