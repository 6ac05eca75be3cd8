#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "mpx/buffer.hpp"

namespace mpx::detail {

// Finds buffers of a list that overlap where one of them is written. Each buffer belongs to an item
// of the list, and those of one item may overlap.
class Extents {
 public:
  void clear() { extents_.clear(); }
  // The buffer has been checked. Its multiplier is added too.
  void add(const ConstBuffer& buffer, std::size_t item, bool written);
  void add_pair(const ConstBuffer& input, const ConstBuffer& output, std::size_t item) {
    add(input, item, false);
    add(output, item, true);
  }

  // The indices of two items that clash, the lower first.
  std::optional<std::pair<std::size_t, std::size_t>> find_clash();
  void check_apart();

 private:
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::size_t item;
    bool written;
  };
  std::vector<Extent> extents_;
};

}  // namespace mpx::detail
