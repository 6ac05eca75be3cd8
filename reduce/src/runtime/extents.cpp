#include "reduce/runtime/extents.hpp"

#include <algorithm>
#include <string>

#include "reduce/arguments.hpp"
#include "reduce/formats.hpp"

namespace mpx::detail {

void Extents::add(const ConstBuffer& buffer, std::size_t item, bool written) {
  if (buffer.count == 0) return;
  const auto begin = reinterpret_cast<std::uintptr_t>(buffer.data);
  extents_.push_back({begin, begin + buffer.count * width(buffer.dtype), item, written});
  add(multiplier_buffer(buffer.multiplier, buffer.memory), item, false);
}

std::optional<std::pair<std::size_t, std::size_t>> Extents::find_clash() {
  const auto before = [](const Extent& a, const Extent& b) { return a.begin < b.begin; };
  if (!std::is_sorted(extents_.begin(), extents_.end(), before)) {
    std::sort(extents_.begin(), extents_.end(), before);
  }
  // Of those visited, the written ones that are still open belong to one item. So it is enough to
  // know how far they reach, and the two farthest reaches of any kind that are of different items.
  Extent written{};
  Extent farthest{};
  Extent second{};
  for (const Extent& extent : extents_) {
    const Extent& any = farthest.item != extent.item ? farthest : second;
    const Extent& other = extent.written ? any : written;
    if (other.end > extent.begin && other.item != extent.item)
      return std::minmax(other.item, extent.item);
    if (extent.written && extent.end > written.end) written = extent;
    if (extent.end > farthest.end) {
      if (farthest.item != extent.item) second = farthest;
      farthest = extent;
    } else if (extent.item != farthest.item && extent.end > second.end) {
      second = extent;
    }
  }
  return std::nullopt;
}

void Extents::check_apart() {
  const auto clash = find_clash();
  if (!clash) return;
  reject("buffers " + std::to_string(clash->first) + " and " + std::to_string(clash->second) +
         " overlap, or one holds the other's multiplier, where the call writes");
}

}  // namespace mpx::detail
