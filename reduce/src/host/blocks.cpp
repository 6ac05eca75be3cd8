#include "host/loops.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace mpx::detail {
namespace {

using Tile = std::array<float, kLargestBlock>;

std::byte* bytes_of(Tile& tile) { return reinterpret_cast<std::byte*>(tile.data()); }

// Another program's codes may be inf or NaN, which no scale changes.
void restore_non_finite(const Quantized& blocks, std::size_t count, Tile& values) {
  if (!has_non_finite(blocks.codes, blocks.format.dtype, count)) return;
  Tile unscaled;
  run_pass({.a = {blocks.codes, blocks.format.dtype}, .b = {}, .sinks = {bytes_of(unscaled)}},
           count);
  for (std::size_t i = 0; i < count; ++i) {
    if (!std::isfinite(unscaled[i])) values[i] = unscaled[i];
  }
}

}  // namespace

bool run_encoding(const BlockEncoding& job) {
  Tile values;
  bool flagged = false;
  for (std::size_t first = 0; first < job.count; first += values.size()) {
    const std::size_t count = std::min(values.size(), job.count - first);
    run_pass({.a = operand_of(job.source, first), .b = {}, .sinks = {bytes_of(values)}}, count);
    flagged |= encode_blocks(values.data(), count, job.to.from(first), /*keep_nonzero=*/false);
  }
  return flagged;
}

bool run_decoding(const BlockDecoding& job) {
  Tile values;
  bool flagged = false;
  for (std::size_t first = 0; first < job.count; first += values.size()) {
    const std::size_t count = std::min(values.size(), job.count - first);
    decode_blocks(job.from.from(first), count, values.data());
    restore_non_finite(job.from.from(first), count, values);
    flagged |= run_pass({.a = {bytes_of(values)},
                         .b = {},
                         .out = job.out,
                         .sinks = {static_cast<std::byte*>(job.sink) + first * width(job.out)}},
                        count);
  }
  return flagged;
}

}  // namespace mpx::detail
