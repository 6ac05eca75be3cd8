#include "control.hpp"

#include <algorithm>
#include <bit>

namespace mpx::detail {

Control::Control(Link& link)
    : link_(link), levels_(butterfly(link.roster().rank, link.roster().size)) {}

std::vector<std::string> Control::gather_text(const std::string& mine) {
  const std::vector<std::size_t> lengths = gather(mine.size());
  return split_texts(concatenate(std::span(mine), lengths).data(), lengths);
}

const std::byte* Control::exchange(const void* mine, std::span<const std::size_t> bounds) {
  if (bounds.back() > capacity_) {
    capacity_ = std::bit_ceil(std::max<std::size_t>(bounds.back(), 4096));
    scratch_ = link_.allocate(capacity_);
  }
  const auto bytes_of = [&](Group group) {
    return std::span(scratch_ + bounds[group.begin], scratch_ + bounds[group.end]);
  };
  const int rank = link_.roster().rank;
  const std::span own = bytes_of({rank, rank + 1});
  if (!own.empty()) std::memcpy(own.data(), mine, own.size());
  for (const Level& level : levels_) {
    trade(link_, level, bytes_of(level.mine), bytes_of(level.theirs), {});
  }
  return scratch_;
}

}  // namespace mpx::detail
