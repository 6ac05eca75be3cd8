#include "handshake/control.hpp"

#include <algorithm>
#include <bit>
#include <new>

#include "comm/withdrawal.hpp"

namespace mpx::detail {

std::vector<std::string> Control::gather_text(const std::string& mine) {
  const std::vector<std::size_t> lengths = gather(mine.size());
  return split_texts(concatenate(std::span(mine), lengths).data(), lengths);
}

Fault Control::compare(const Agreement& agreement) {
  const Fault& fault = agreement.fault;
  int code = 0;
  for (const int other : gather(fault ? static_cast<int>(fault->code()) : 0)) {
    if (code == 0 || other == static_cast<int>(ErrorCode::system)) code = other;
  }
  if (code != 0) {
    // A fault that was agreed on a narrower communicator names the operation already.
    const std::string prefix = std::string(agreement.operation) + ": ";
    std::string own = fault ? fault->what() : "";
    if (own.starts_with(prefix)) own.erase(0, prefix.size());
    const std::vector<std::string> texts = gather_text(own);
    const bool as_one = !agreement.operation.empty() && all_equal(texts);
    return Error(static_cast<ErrorCode>(code), as_one ? texts[0] : faults_by_rank(texts));
  }
  if (!agreement.describe) return std::nullopt;

  Fingerprint own;
  agreement.describe(own);
  const std::vector<std::uint64_t> first = broadcast(own.words());
  const std::size_t differs = std::ranges::equal(first, own.words())
                                  ? Fingerprint::kNone
                                  : std::ranges::mismatch(first, own.words()).in1 - first.begin();
  Fingerprint shown(std::ranges::min(gather(differs)));
  if (!shown.explains()) return std::nullopt;
  agreement.describe(shown);
  const std::string name = std::ranges::max(gather_text(shown.name()));
  const std::vector<std::string> values = gather_text(shown.text().empty() ? "none" : shown.text());
  return Error(ErrorCode::mismatch, name + " differs: " + values_by_rank(values));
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
