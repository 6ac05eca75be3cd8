#include "parcel.hpp"

#include <algorithm>
#include <bit>

namespace mpx::detail {

std::size_t parcel_capacity(std::size_t budget, std::size_t count, std::size_t most) {
  return std::max(kSmallestParcel, kFirstPiece + std::bit_floor(std::min(most, budget / count)));
}

std::size_t parcel_bytes(const Chunk& chunk, Form form) {
  if (chunk.empty()) return 0;
  std::size_t last_start = kFirstPiece;
  for (std::size_t i = 0; i + 1 < chunk.size(); ++i) last_start += stride(chunk[i], form);
  return last_start + chunk.back().count * width(chunk.back().segment->*form);
}

void Cursor::start(const Call& call, Cut cut, int owner, Form first, Form second) {
  call_ = &call;
  cut_ = cut;
  owner_ = owner;
  first_ = first;
  second_ = second;
  entered_ = 0;
  rest_ = {};
  skip_empty();
}

void Cursor::skip_empty() {
  while (done() && entered_ < call_->segments.size()) {
    rest_ = call_->owned(call_->segments[entered_++], cut_, owner_);
  }
}

void Cursor::next(std::size_t room, Chunk& chunk) {
  chunk.clear();
  for (std::size_t used = kFirstPiece; !done() && used < room;) {
    const Segment& segment = call_->segments[entered_ - 1];
    const Form wider = width(segment.*first_) > width(segment.*second_) ? first_ : second_;
    std::size_t count = rest_.size();
    if (count * width(segment.*wider) > room - used) {
      count = (room - used) / width(segment.*wider) / kBlockElements * kBlockElements;
      if (count == 0) return;
    }
    chunk.push_back({&segment, rest_.begin, count});
    used += stride(chunk.back(), wider);
    rest_.begin += count;
    skip_empty();
  }
}

}  // namespace mpx::detail
