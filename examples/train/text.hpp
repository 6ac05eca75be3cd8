#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "model.hpp"

namespace train {

// A text as symbols, one for each byte value that occurs. Every tenth page is held out.
class Text {
 public:
  // A path is a file, or a folder of files. Throws if there is too little text.
  explicit Text(const std::vector<std::string>& paths);

  [[nodiscard]] std::size_t size() const { return symbols_.size(); }
  [[nodiscard]] std::size_t vocabulary() const { return vocabulary_; }

  // One rank's share of a step's samples. The samples do not depend on the number of ranks.
  [[nodiscard]] std::vector<Sample> batch(std::uint64_t seed, int step, int size, int rank,
                                          int ranks) const;
  [[nodiscard]] std::vector<Sample> held_out(int rank, int ranks) const;

 private:
  [[nodiscard]] Sample sample(std::size_t page, std::size_t offset) const;

  std::vector<std::uint8_t> symbols_;
  std::size_t vocabulary_ = 0;
};

}  // namespace train
