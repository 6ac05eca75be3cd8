#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/fingerprint.hpp"
#include "comm/request.hpp"
#include "message/wire.hpp"
#include "reduce/formats.hpp"
#include "reduce/runtime/extents.hpp"

namespace mpx::detail {

// What a profiler calls it, or the act of leaving it to the background.
inline const char* range_name(Collective collective, bool deferred = false) {
  static constexpr std::array<std::array<const char*, 2>, 5> kNames = {
      {{"mpx::barrier", ""},
       {"mpx::allreduce", "mpx::allreduce (async)"},
       {"mpx::reduce_scatter", "mpx::reduce_scatter (async)"},
       {"mpx::allgather", "mpx::allgather (async)"},
       {"mpx::broadcast", "mpx::broadcast (async)"}}};
  return kNames[static_cast<std::size_t>(collective)][deferred ? 1 : 0];
}

struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
};

// One input and its output. Both are parts of a vector of `count` elements, and all positions are
// positions in that vector.
struct Segment {
  std::size_t count = 0;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  Range given;  // What the input holds.
  Range kept;   // What the output holds.
  Multiplier multiplier = {};
  DType in = DType::fp32;
  DType out = DType::fp32;
  DType partial = DType::fp32;   // The type of partial results, in a reduction.
  DType narrower = DType::fp32;  // Of `in` and `out`: what an allgather or broadcast sends.
  DType coded = DType::fp32;     // Of the elements on a lossy wire.
  std::size_t first_block = 0;   // How many blocks the segments before it have.
  std::size_t bounds = kEqual;   // Where its slices' bounds are in Call::bounds.

  // As in an Ownership, if the caller gave one.
  int owner = kShared;
  bool in_norm = false;
  std::size_t first_residual = 0;

  static constexpr std::size_t kEqual = ~std::size_t{0};
  static constexpr int kShared = -1;

  [[nodiscard]] const std::byte* input_at(std::size_t position) const {
    return input + (position - given.begin) * width(in);
  }
  [[nodiscard]] std::byte* output_at(std::size_t position) const {
    return output + (position - kept.begin) * width(out);
  }
};

// Which of a segment's types a message holds.
enum class Encoding : std::uint8_t { input, output, partial, narrower, coded };

inline DType type_of(const Segment& segment, Encoding encoding) {
  static constexpr std::array kTypes = {&Segment::in, &Segment::out, &Segment::partial,
                                        &Segment::narrower, &Segment::coded};
  return segment.*kTypes[static_cast<std::size_t>(encoding)];
}

// The library cuts a segment only at multiples of this, which keeps vectors and cache lines whole.
inline constexpr std::size_t kBlockElements = 128;

// Which rank owns which elements.
enum class Cut : std::uint8_t {
  whole,   // Each rank owns everything.
  even,    // The blocks of all segments, one after another, are shared out equally.
  slices,  // As the collective defines: each rank its slice, or the root everything.
};

// A checked request. One object serves call after call, so that its vectors stop allocating.
class Call : public Request {
 public:
  Call(int own_rank, int ranks) : rank(own_rank), size(ranks) {}

  // Throws an Error if this rank's arguments are invalid. It clears `planned`, unless the request
  // is the last one again at other addresses.
  void assign(const Request& request);
  // What the ranks must agree on.
  void describe(Fingerprint& fingerprint) const;

  [[nodiscard]] bool reduces() const {
    return collective == Collective::allreduce || collective == Collective::reduce_scatter;
  }
  [[nodiscard]] bool lossy() const { return lossy_; }
  [[nodiscard]] Encoding on_wire(Encoding exact) const { return lossy_ ? Encoding::coded : exact; }
  // Whether a rank's input is one of a reduction's or a broadcast's.
  [[nodiscard]] bool contributes(int other) const { return reduces() || other == root; }
  [[nodiscard]] const float* factor_at() const {
    return scale_at != nullptr ? &scale_at->of_sums : nullptr;
  }
  // Totals over all segments.
  [[nodiscard]] std::size_t elements() const;
  [[nodiscard]] std::size_t bytes(Encoding encoding) const;
  // Who owns what, where slices go to their owners first.
  [[nodiscard]] Cut reduction_cut() const {
    return collective == Collective::reduce_scatter ? Cut::slices : Cut::even;
  }
  [[nodiscard]] Range owned(const Segment& segment, Cut cut, int owner) const;

  int rank;
  int size;
  Memory memory = Memory::host;
  float factor = 1;
  WirePlan plan;
  std::string_view algorithm;   // The name of the one that was selected.
  std::uint64_t arguments = 0;  // A hash of all that the ranks must agree on.
  bool planned = false;         // Whether those two hold, and so does the algorithm's own plan.
  std::vector<Segment> segments;
  std::vector<std::size_t> bounds;  // size + 1 for each segment whose slices are not equal.
  std::size_t blocks = 0;
  std::size_t output_bytes = 0;

 private:
  [[nodiscard]] bool differs_only_in_addresses(const Request& other) const;
  void add_segment(std::size_t index);
  void check_buffers(const ConstBuffer& input, const Buffer& output) const;
  void point_at(Segment& segment, const ConstBuffer& input, const Buffer& output) const;
  void cut_slices(Segment& segment, std::size_t own_count, std::span<const std::size_t> shares);
  void check_in_place(const Segment& segment) const;
  void check_segments_apart();

  bool lossy_ = false;
  Extents extents_;
};

}  // namespace mpx::detail
