#pragma once

#include <memory>
#include <vector>

#include "state/optimizer.hpp"

namespace mpx::detail {

// The summation tree of the numeric contract, continued over a step's micro-batches. The latest
// micro-batch is in the shard's gradients. Level k holds the fp32 sum of 2^k earlier ones, if bit k
// of their count is set.
//
// `reduced` says by parameter whether the latest has a gradient. The caller flushes the kernels.
class PartialSums {
 public:
  explicit PartialSums(const Optimizer& optimizer) : optimizer_(optimizer) {}

  // The number of earlier micro-batches.
  [[nodiscard]] std::size_t count() const { return count_; }
  void clear() { count_ = 0; }

  // Makes the latest an earlier one. It allocates a level the first time that it needs it.
  void push(std::vector<bool> reduced, StatusData* status, Stream stream);
  // Leaves the sum of all, times a factor, in the shard. Returns which parameters have one.
  std::vector<bool> fold(std::vector<bool> reduced, Multiplier factor, StatusData* status,
                         Stream stream);

  [[nodiscard]] std::size_t bytes() const { return levels_.size() * level_bytes_; }

 private:
  struct Level {
    std::shared_ptr<std::byte> sums;
    std::vector<bool> reduced;
  };

  // Adds the latest and these levels, given as bits, into a level or else into the shard.
  void add_up(std::size_t levels, std::vector<bool>& reduced, const Level* into, Reduction job,
              Stream stream) const;

  const Optimizer& optimizer_;
  std::vector<Level> levels_;
  std::size_t level_bytes_ = 0;
  std::size_t count_ = 0;
};

}  // namespace mpx::detail
