// How a call is cut into chunks, and how a chunk is laid out to travel.
//
// A message is a StatusData, then each piece of the chunk. A piece's elements start on a cache
// line, and its multiplier lies just before them. On a wire of blocks, their scales follow. Sizes
// follow from the call alone, so both ends of a message know them.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "engine/call.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

struct Piece {
  const Segment* segment;
  std::size_t first;
  std::size_t count;
  std::size_t passed;  // How many of its owner's elements come before it.
};
using Chunk = std::vector<Piece>;

// The encodings in which a chunk is sent. They need not differ.
using Encodings = std::array<Encoding, 3>;
constexpr Encodings only(Encoding encoding) { return {encoding, encoding, encoding}; }

inline constexpr std::size_t kLine = 64;
inline constexpr std::size_t kFirstPiece = kLine;  // Where the first piece's elements start.
inline constexpr std::size_t kPrefix = 16;         // Room for a multiplier.
// Any message of this size has room for a block.
inline constexpr std::size_t kSmallestMessage = kFirstPiece + kBlockElements * sizeof(float);
static_assert(sizeof(StatusData) + kPrefix <= kFirstPiece);

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

inline bool has_scales(const Segment& segment, Encoding encoding) {
  return encoding == Encoding::coded && width(segment.coded) == 1;
}

// Where the scales start, after `count` codes.
constexpr std::size_t scales_offset(std::size_t count) { return round_up(count, sizeof(float)); }

// MX scales take as much room as an amax does.
inline std::size_t piece_bytes(const Segment& segment, std::size_t count, Encoding encoding) {
  static_assert(kWireBlock == kBlockElements && kWireBlock / kMxBlock == sizeof(float));
  if (!has_scales(segment, encoding)) return count * width(type_of(segment, encoding));
  return scales_offset(count) + round_up(count, kWireBlock) / kMxBlock;
}

// From the start of a piece's elements to the start of the next piece's.
inline std::size_t stride(const Piece& piece, Encoding encoding) {
  return round_up(piece_bytes(*piece.segment, piece.count, encoding) + kPrefix, kLine);
}

// The longest message, with up to `most` bytes of elements, of which `count` fit in `budget`.
std::size_t message_capacity(std::size_t budget, std::size_t count, std::size_t most);

// 0 for an empty chunk, which is not sent.
std::size_t message_bytes(const Chunk& chunk, Encoding encoding);

// From the start of a message to that of the next in the same slot.
inline std::size_t message_span(const Chunk& chunk, Encoding encoding) {
  return round_up(message_bytes(chunk, encoding), kLine);
}

// Makes room in each chunk for any that a message of `room` bytes can hold of the call.
void reserve_chunks(std::span<Chunk> chunks, const Call& call, std::size_t room);

// Walks the elements that one rank owns, a chunk at a time.
class Chunker {
 public:
  Chunker() = default;
  Chunker(const Call& call, Cut cut, int owner, const Encodings& encodings)
      : call_(&call), cut_(cut), owner_(owner), encodings_(encodings) {
    skip_empty();
  }

  [[nodiscard]] bool done() const { return rest_.size() == 0; }

  // Replaces `chunk` with as much as a message of `room` bytes holds.
  void next(std::size_t room, Chunk& chunk);

 private:
  void skip_empty();

  const Call* call_ = nullptr;
  Cut cut_ = Cut::whole;
  int owner_ = 0;
  Encodings encodings_ = {};
  std::size_t passed_ = 0;
  std::size_t entered_ = 0;  // How many segments. `rest_` is what is left of the last of them.
  Range rest_;
};

}  // namespace mpx::detail
