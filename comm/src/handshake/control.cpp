#include "handshake/control.hpp"

#include <algorithm>
#include <bit>
#include <new>

#include "comm/withdrawal.hpp"

namespace mpx::detail {

Control::Control(Link& link)
    : link_(link), levels_(butterfly(link.group().rank, link.group().size)) {}

std::vector<std::string> Control::gather_text(const std::string& mine) {
  const std::vector<std::size_t> lengths = gather(mine.size());
  return split_texts(concatenate(std::span(mine), lengths).data(), lengths);
}

void Control::reserve(std::size_t bytes) {
  if (bytes <= capacity_) return;
  const std::size_t capacity = std::bit_ceil(std::max<std::size_t>(bytes, 4096));
  scratch_ = link_.allocate(capacity);
  capacity_ = capacity;
}

void Control::check_in() {
  reserve(2 * sizeof(Withdrawal));
  auto* const words = new (scratch_) Withdrawal[2];
  for (const Level& level : levels_) {
    trade(link_, level, std::as_bytes(std::span(words, 1)),
          std::as_writable_bytes(std::span(words + 1, 1)), {});
    words[0].merge(words[1]);
  }
  words[0].check();
}

const std::byte* Control::exchange(const void* mine, std::span<const std::size_t> bounds) {
  reserve(bounds.back());
  check_in();
  const auto bytes_of = [&](RankRange group) {
    return std::span(scratch_ + bounds[group.begin], scratch_ + bounds[group.end]);
  };
  const int rank = link_.group().rank;
  const std::span own = bytes_of({rank, rank + 1});
  if (!own.empty()) std::memcpy(own.data(), mine, own.size());
  for (const Level& level : levels_) {
    trade(link_, level, bytes_of(level.mine), bytes_of(level.theirs), {});
  }
  return scratch_;
}

}  // namespace mpx::detail
