// The numeric contract's tree, as passes over tiles that stay in the first-level cache.
//
// Sources are pushed in rank order. The top two are combined while their levels match, and what
// is left is folded from the right. Where the sources and the output have the accumulator's type,
// so do the partial results, and storing one is the rounding that the contract asks for. Otherwise
// they are rounded within fp32, which is several times faster than through their codes.
#include "host/loops.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "reduce/formats.hpp"

namespace mpx::detail {
namespace {

constexpr std::size_t kMaxDepth = 33;  // The levels of 2^31 ranks, and the source being pushed.
constexpr std::size_t kPoolFloats = 6144;
constexpr std::size_t kMaxTile = 1024;

// From element `first` on, with one that is present in front.
std::array<std::byte*, 2> sinks_from(const Reduction& job, std::size_t first) {
  std::array<std::byte*, 2> sinks = {};
  std::size_t present = 0;
  for (void* sink : job.sinks) {
    if (sink != nullptr) sinks[present++] = static_cast<std::byte*>(sink) + first * width(job.out);
  }
  return sinks;
}

class Tree {
 public:
  Tree(const Reduction& reduction, std::size_t skipped) : job_(reduction), skipped_(skipped) {
    std::size_t ranks = 0;
    bool alike = job_.out == job_.accum;
    for (const Source& source : job_.sources) {
      ranks += std::size_t{1} << source.level;
      alike = alike && source.dtype == job_.accum;
    }
    held_ = alike ? job_.accum : DType::fp32;
    const std::size_t depth = std::min(job_.sources.size(), std::bit_width(ranks) + std::size_t{1});
    tile_ = std::min(kMaxTile, kPoolFloats / depth / kWireBlock * kWireBlock);
  }

  bool run() {
    for (std::size_t first = 0; first < job_.count; first += count_) {
      count_ = std::min(tile_, job_.count - first);
      run_tile(first);
    }
    return flagged_;
  }

 private:
  struct Node {
    Operand value;
    int level;
  };

  void run_tile(std::size_t first) {
    depth_ = 0;
    for (const Source& source : job_.sources) {
      // Combining is put off until another source comes, so that the last pass writes the sinks.
      while (depth_ > 1 && stack_[depth_ - 2].level == stack_[depth_ - 1].level) combine_top();
      stack_[depth_] = {source.scales != nullptr ? decoded(source, skipped_ + first)
                                                 : operand_of(source, skipped_ + first),
                        source.level};
      ++depth_;
      if (needs_rounding(stack_[depth_ - 1].value)) round_to_accumulator(depth_ - 1);
    }
    while (depth_ > (can_finish_with_two() ? 2 : 1)) combine_top();

    Pass last = depth_ == 2 ? pair_on_top() : Pass{.a = stack_[0].value, .b = {}};
    last.factor = job_.factor;
    last.out = job_.out;
    last.sinks = sinks_from(job_, first);
    std::byte* const distant = job_.streaming ? last.sinks[0] : nullptr;
    if (last.sinks[0] == nullptr || distant != nullptr) last.sinks[0] = tile(kPoolFloats);
    flagged_ |= run_pass(last, count_);
    if (distant != nullptr) copy_past_cache(distant, last.sinks[0], count_ * width(job_.out));
    if (job_.sum_squares) {
      run_measurement({.source = {last.sinks[0], job_.out},
                       .count = count_,
                       .total = &job_.status->sum_of_squares});
    }
  }

  // Into the tile of the node that is being pushed.
  Operand decoded(const Source& source, std::size_t first) {
    const Quantized blocks = {wire_blocks(source.dtype, source.scale),
                              static_cast<std::byte*>(const_cast<void*>(source.data)),
                              const_cast<std::byte*>(source.scales)};
    std::byte* const values = tile(depth_ * tile_);
    decode_blocks(blocks.from(first), count_, reinterpret_cast<float*>(values));
    return {values};
  }

  // A pass computes in fp32, so an fp32 accumulator rounds nothing.
  [[nodiscard]] bool needs_rounding(const Operand& value) const {
    return job_.accum != DType::fp32 && (value.dtype != job_.accum || value.weight != 1);
  }

  [[nodiscard]] bool can_finish_with_two() const {
    return job_.accum == DType::fp32 || (job_.accum == job_.out && job_.factor == 1);
  }

  void round_to_accumulator(std::size_t position) {
    store({.a = stack_[position].value, .b = {}}, position);
  }

  Pass pair_on_top() {
    // Two fused passes are faster than one general pass on mixed types.
    if (stack_[depth_ - 2].value.dtype != stack_[depth_ - 1].value.dtype) {
      for (const std::size_t position : {depth_ - 2, depth_ - 1}) {
        if (stack_[position].value.dtype != held_) round_to_accumulator(position);
      }
    }
    return {.a = stack_[depth_ - 2].value, .b = stack_[depth_ - 1].value, .op = job_.op};
  }

  void combine_top() {
    store(pair_on_top(), depth_ - 2);
    --depth_;
    ++stack_[depth_ - 1].level;
  }

  // Makes the result of `pass` the node at `position`.
  void store(Pass pass, std::size_t position) {
    pass.out = held_;
    pass.sinks = {tile(position * tile_)};
    flagged_ |= run_pass(pass, count_);
    if (held_ != job_.accum)
      flagged_ |= round_values(reinterpret_cast<float*>(pass.sinks[0]), count_, job_.accum);
    stack_[position].value = {pass.sinks[0], held_};
  }

  std::byte* tile(std::size_t offset) { return pool_.data() + offset * sizeof(float); }

  const Reduction& job_;
  std::size_t skipped_;
  DType held_ = DType::fp32;  // The type in which partial results are kept.
  std::size_t tile_ = 0;
  std::size_t count_ = 0;
  std::size_t depth_ = 0;
  bool flagged_ = false;
  std::array<Node, kMaxDepth> stack_;
  // A tile for each node, then one for a result that nobody wants or that bypasses the cache.
  alignas(64) std::array<std::byte, (kPoolFloats + kMaxTile) * sizeof(float)> pool_;
};

}  // namespace

Operand operand_of(const Source& source, std::size_t first) {
  const float* weight = source.multiplier.pointer();
  return {static_cast<const std::byte*>(source.data) + first * width(source.dtype), source.dtype,
          weight != nullptr ? *weight : source.multiplier.value()};
}

bool reduce_tree(const Reduction& job, std::size_t skipped) {
  // A tree of one pass needs no tiles.
  const std::size_t n = job.sources.size();
  const auto [first, second] = job.sinks;
  if (n > 2 || job.sum_squares || job.accum != DType::fp32 || job.sources[0].scales != nullptr ||
      job.sources[n - 1].scales != nullptr || job.sources[0].dtype != job.sources[n - 1].dtype ||
      (first == nullptr && second == nullptr)) {
    return Tree(job, skipped).run();
  }
  return run_pass({.a = operand_of(job.sources[0], skipped),
                   .b = n == 2 ? operand_of(job.sources[1], skipped) : Operand(),
                   .op = job.op,
                   .factor = job.factor,
                   .out = job.out,
                   .sinks = sinks_from(job, 0)},
                  job.count);
}

}  // namespace mpx::detail
