#include "message/message.hpp"

#include <algorithm>
#include <bit>

namespace mpx::detail {

std::size_t message_capacity(std::size_t budget, std::size_t count, std::size_t most) {
  return std::max(kSmallestMessage, kFirstPiece + std::bit_floor(std::min(most, budget / count)));
}

std::size_t message_bytes(const Chunk& chunk, Encoding encoding) {
  if (chunk.empty()) return 0;
  std::size_t last_start = kFirstPiece;
  for (std::size_t i = 0; i + 1 < chunk.size(); ++i) last_start += stride(chunk[i], encoding);
  return last_start + piece_bytes(*chunk.back().segment, chunk.back().count, encoding);
}

void reserve_chunks(std::span<Chunk> chunks, const Call& call, std::size_t room) {
  const std::size_t pieces = std::min(call.segments.size(), room / kLine);
  for (Chunk& chunk : chunks) chunk.reserve(pieces);
}

void Chunker::skip_empty() {
  while (done() && entered_ < call_->segments.size()) {
    const Segment& segment = call_->segments[entered_++];
    rest_ = call_->owned(segment, cut_, owner_);
    if (segment.owner != Segment::kShared) passed_ = segment.first_residual;
  }
}

void Chunker::next(std::size_t room, Chunk& chunk) {
  chunk.clear();
  for (std::size_t used = kFirstPiece; !done() && used < room;) {
    const Segment& segment = call_->segments[entered_ - 1];
    const auto block_bytes = [&](Encoding encoding) {
      return piece_bytes(segment, kBlockElements, encoding);
    };
    Encoding widest = encodings_[0];
    for (const Encoding encoding : {encodings_[1], encodings_[2]}) {
      if (encoding != widest && block_bytes(encoding) > block_bytes(widest)) widest = encoding;
    }
    std::size_t count = rest_.size();
    if (piece_bytes(segment, count, widest) > room - used) {
      count = (room - used) / block_bytes(widest) * kBlockElements;
      if (count == 0) return;
    }
    chunk.push_back({&segment, rest_.begin, count, passed_});
    used += stride(chunk.back(), widest);
    passed_ += count;
    rest_.begin += count;
    skip_empty();
  }
}

}  // namespace mpx::detail
