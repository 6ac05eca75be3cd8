#include "payload.hpp"

#include <algorithm>
#include <array>

namespace mpx::detail {
namespace {

Source input_source(const Piece& piece) {
  const Segment& segment = *piece.segment;
  return {segment.input_at(piece.first), segment.in, segment.multiplier};
}

// A piece that was packed with its multiplier.
Source packed_source(const std::byte* elements, DType dtype) {
  return {elements, dtype, reinterpret_cast<const float*>(elements - kPrefix)};
}

}  // namespace

void Payload::send_status(std::byte* parcel) {
  kernels_.copy(parcel, status_, sizeof(StatusData), call_.stream);
}

void Payload::merge_status(const std::byte* parcel) {
  kernels_.merge(status_, reinterpret_cast<const StatusData*>(parcel), call_.stream);
}

void Payload::copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes != 0) kernels_.copy(to, from, bytes, call_.stream);
}

void Payload::pack(const Chunk& chunk, std::byte* parcel) {
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const Segment& segment = *piece.segment;
    kernels_.store(reinterpret_cast<float*>(parcel + at - kPrefix), segment.multiplier,
                   call_.stream);
    copy(parcel + at, segment.input_at(piece.first), piece.count * width(segment.in));
    at += stride(piece, &Segment::in);
  }
}

void Payload::reduce(const Chunk& chunk, std::span<const std::byte* const> parcels,
                     std::byte* result) {
  sources_.resize(parcels.size());
  std::size_t in_at = kFirstPiece;
  std::size_t out_at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const Segment& segment = *piece.segment;
    const auto source = [&](int rank) {
      return rank == call_.rank ? input_source(piece)
                                : packed_source(parcels[rank] + in_at, segment.in);
    };
    std::byte* const copy = result != nullptr ? result + out_at : nullptr;
    if (call_.reduces()) {
      for (int rank = 0; rank < call_.size; ++rank) {
        sources_[rank] = source(rank);
        sources_[rank].level = call_.levels[rank];
      }
      finish(piece, copy);
    } else {
      convert(piece, source(call_.root), {segment.output_at(piece.first), copy});
    }
    in_at += stride(piece, &Segment::in);
    out_at += stride(piece, &Segment::out);
  }
  if (result != nullptr && !chunk.empty()) send_status(result);
}

void Payload::share(const Chunk& chunk, std::byte* parcel, bool to_output) {
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const Segment& segment = *piece.segment;
    std::byte* const output = to_output ? segment.output_at(piece.first) : nullptr;
    std::byte* rounded = parcel != nullptr ? parcel + at : nullptr;
    if (parcel != nullptr && segment.narrower != segment.out) {
      // Each rank widens for itself.
      kernels_.store(reinterpret_cast<float*>(rounded - kPrefix), segment.multiplier, call_.stream);
      copy(rounded, segment.input_at(piece.first), piece.count * width(segment.in));
      rounded = nullptr;
    }
    if (output != nullptr || rounded != nullptr) {
      convert(piece, input_source(piece), {output, rounded});
    }
    at += stride(piece, &Segment::narrower);
  }
  if (parcel != nullptr && !chunk.empty()) send_status(parcel);
}

void Payload::unpack(const Chunk& chunk, const std::byte* parcel, Form form) {
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const Segment& segment = *piece.segment;
    const DType dtype = segment.*form;
    const Source source =
        dtype == segment.out ? Source{parcel + at, dtype} : packed_source(parcel + at, dtype);
    // The owner has looked for inf and NaN already. In place, this output was read a moment ago.
    const bool cached = call_.reduces() && segment.input == segment.output;
    kernels_.convert({.source = source,
                      .out = segment.out,
                      .sinks = {segment.output_at(piece.first)},
                      .count = piece.count,
                      .streaming = !cached && call_.output_bytes >= streaming_bytes_,
                      .status = status_},
                     call_.stream);
    at += stride(piece, form);
  }
  if (!chunk.empty()) merge_status(parcel);
}

void Payload::begin_partial(const Chunk& chunk, std::byte* parcel) {
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    round_partial(piece, std::array{input_source(piece)}, parcel + at);
    at += stride(piece, &Segment::partial);
  }
  send_status(parcel);
}

void Payload::add_partials(const Chunk& chunk, const std::byte* left, const std::byte* right,
                           std::byte* sum) {
  if (chunk.empty()) return;  // Nothing was traded.
  merge_status(left);
  merge_status(right);
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const DType dtype = piece.segment->partial;
    round_partial(piece, std::array{Source{left + at, dtype}, Source{right + at, dtype}}, sum + at);
    at += stride(piece, &Segment::partial);
  }
  send_status(sum);
}

void Payload::finish_partial(const Chunk& chunk, const std::byte* parcel) {
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    sources_.assign(1, {parcel + at, piece.segment->partial});
    finish(piece, nullptr);
    at += stride(piece, &Segment::partial);
  }
}

// Reduces `sources_` to final results. Those that this rank does not keep count for the flag.
void Payload::finish(const Piece& piece, std::byte* result) {
  const Segment& segment = *piece.segment;
  const std::size_t end = piece.first + piece.count;
  const std::array<std::size_t, 4> edges = {piece.first,
                                            std::clamp(segment.kept.begin, piece.first, end),
                                            std::clamp(segment.kept.end, piece.first, end), end};
  for (std::size_t part = 0; part < 3; ++part) {
    const std::size_t count = edges[part + 1] - edges[part];
    if (count == 0) continue;
    kernels_.reduce({.sources = sources_,
                     .op = call_.op,
                     .accum = segment.partial,
                     .factor = call_.factor,
                     .out = segment.out,
                     .sinks = part == 1 ? Sinks{segment.output_at(edges[1]), result} : Sinks{},
                     .count = count,
                     .sum_squares = part == 1 && call_.sum_squares,
                     .streaming = call_.streaming,
                     .status = status_},
                    call_.stream);
    if (edges[part + 1] == end) return;
    for (Source& source : sources_) {
      source.data = static_cast<const std::byte*>(source.data) + count * width(source.dtype);
    }
  }
}

void Payload::round_partial(const Piece& piece, std::span<const Source> sources, std::byte* to) {
  const DType partial = piece.segment->partial;
  kernels_.reduce({.sources = sources,
                   .op = call_.op,
                   .accum = partial,
                   .out = partial,
                   .sinks = {to},
                   .count = piece.count,
                   .status = status_},
                  call_.stream);
}

void Payload::convert(const Piece& piece, const Source& source, Sinks sinks) {
  kernels_.convert({.source = source,
                    .out = piece.segment->out,
                    .sinks = sinks,
                    .count = piece.count,
                    .check_inf = call_.check_inf,
                    .status = status_},
                   call_.stream);
}

}  // namespace mpx::detail
