#include "message/payload.hpp"

#include <algorithm>
#include <array>
#include <bit>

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

void Payload::copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes != 0) kernels_.copy(to, from, bytes, call_.stream);
}

void Payload::pack(const Chunk& chunk, std::byte* message) {
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const Segment& segment = *piece.segment;
    kernels_.store(reinterpret_cast<float*>(message + at - kPrefix), segment.multiplier,
                   call_.stream);
    copy(message + at, segment.input_at(piece.first), piece.count * width(segment.in));
    at += stride(piece, Encoding::input);
  }
}

std::byte* Payload::lend(const Chunk& chunk, std::byte* message) {
  const Piece& piece = chunk.front();
  kernels_.store(reinterpret_cast<float*>(message + kFirstPiece - kPrefix),
                 piece.segment->multiplier, call_.stream);
  return const_cast<std::byte*>(piece.segment->input_at(piece.first));
}

Source Payload::source_in(const std::byte* elements, const Piece& piece, Encoding encoding) const {
  const DType dtype = type_of(*piece.segment, encoding);
  if (encoding == Encoding::input) return packed_source(elements, dtype);
  if (!has_scales(*piece.segment, encoding)) return {elements, dtype};
  return {.data = elements,
          .dtype = dtype,
          .scale = call_.plan.format.scale,
          .scales = elements + scales_offset(piece.count)};
}

Quantized Payload::coded_at(std::byte* elements, const Piece& piece) const {
  const bool scaled = elements != nullptr && has_scales(*piece.segment, Encoding::coded);
  return {call_.plan.format, elements, scaled ? elements + scales_offset(piece.count) : nullptr};
}

// Merges the statuses that the terms carry, and calls visit(piece) with its terms in `sources_`.
template <class Visit>
void Payload::for_each_sum(const Chunk& chunk, std::span<const Contribution> terms,
                           const Visit& visit) {
  for (const Contribution& term : terms) {
    if (term.encoding != Encoding::input) work_.merge_status(term.message, call_.stream);
  }
  sources_.resize(terms.size());
  std::size_t in_at = kFirstPiece;
  std::size_t partial_at = kFirstPiece;
  std::size_t codes_at = kFirstPiece;
  for (const Piece& piece : chunk) {
    for (std::size_t i = 0; i < terms.size(); ++i) {
      const auto& [message, encoding, level, sender, ranks] = terms[i];
      const std::size_t at = encoding == Encoding::input     ? in_at
                             : encoding == Encoding::partial ? partial_at
                                                             : codes_at;
      sources_[i] =
          message == nullptr ? input_source(piece) : source_in(message + at, piece, encoding);
      sources_[i].level = level;
    }
    visit(piece);
    in_at += stride(piece, Encoding::input);
    partial_at += stride(piece, Encoding::partial);
    codes_at += stride(piece, Encoding::coded);
  }
}

void Payload::sum_exactly(const Chunk& chunk, std::span<const Contribution> terms,
                          std::byte* message) {
  std::size_t at = kFirstPiece;
  for_each_sum(chunk, terms, [&](const Piece& piece) {
    kernels_.reduce({.sources = sources_,
                     .op = call_.op,
                     .accum = piece.segment->partial,
                     .out = piece.segment->partial,
                     .sinks = {message + at},
                     .count = piece.count,
                     .status = work_.status},
                    call_.stream);
    at += stride(piece, Encoding::partial);
  });
  work_.send_status(message, call_.stream);
}

void Payload::forward(int owner, const Chunk& chunk, std::span<const Contribution> terms,
                      Encoding encoding, std::byte* message) {
  if (chunk.empty()) return;
  if (encoding == Encoding::input) {
    return terms[0].message != nullptr
               ? copy(message, terms[0].message, message_bytes(chunk, encoding))
               : pack(chunk, message);
  }
  if (encoding == Encoding::partial) return sum_exactly(chunk, few_enough(chunk, terms), message);
  std::size_t at = kFirstPiece;
  for_each_sum(chunk, terms, [&](const Piece& piece) {
    kernels_.compress({.sum = {.sources = sources_,
                               .accum = piece.segment->partial,
                               .count = piece.count,
                               .status = work_.status},
                       .to = coded_at(message + at, piece),
                       .residuals = call_.plan.proxy_residuals(owner, piece.passed)},
                      call_.stream);
    at += stride(piece, Encoding::coded);
  });
  work_.send_status(message, call_.stream);
}

// A device takes only so many sources that do not lie evenly apart. The sums of aligned groups of
// as many ranks are subtrees too, and do.
std::span<const Contribution> Payload::few_enough(const Chunk& chunk,
                                                  std::span<const Contribution> terms) {
  if (terms.size() <= kMostScatteredSources || work_.spare.empty()) return terms;
  work_.groups.clear();
  std::byte* message = work_.spare.data();
  while (!terms.empty()) {
    std::size_t taken = 0;
    std::size_t ranks = 0;
    while (taken < terms.size() && ranks < kMostScatteredSources)
      ranks += std::size_t{1} << terms[taken++].level;
    sum_exactly(chunk, terms.first(taken), message);
    work_.groups.push_back(
        {message, Encoding::partial, std::countr_zero(std::max(ranks, kMostScatteredSources))});
    message += message_span(chunk, Encoding::partial);
    terms = terms.subspan(taken);
  }
  return work_.groups;
}

void Payload::reduce(const Chunk& chunk, std::span<const Contribution> terms, std::byte* result) {
  if (chunk.empty()) return;
  std::size_t at = kFirstPiece;
  for_each_sum(chunk, few_enough(chunk, terms), [&](const Piece& piece) {
    std::byte* const copy = result != nullptr ? result + at : nullptr;
    if (call_.lossy()) {
      finish_lossy(piece, copy);
    } else if (call_.reduces()) {
      finish(piece, copy);
    } else {
      convert(piece, sources_[0], {piece.segment->output_at(piece.first), copy});
    }
    at += stride(piece, call_.lossy() ? Encoding::coded : Encoding::output);
  });
  if (result != nullptr) work_.send_status(result, call_.stream);
}

void Payload::share(const Chunk& chunk, std::byte* message, bool to_output) {
  if (call_.lossy()) return reduce(chunk, std::array{Contribution()}, message);
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const Segment& segment = *piece.segment;
    std::byte* const output = to_output ? segment.output_at(piece.first) : nullptr;
    std::byte* rounded = message != nullptr ? message + at : nullptr;
    if (message != nullptr && segment.narrower != segment.out) {
      // Each rank widens for itself.
      kernels_.store(reinterpret_cast<float*>(rounded - kPrefix), segment.multiplier, call_.stream);
      copy(rounded, segment.input_at(piece.first), piece.count * width(segment.in));
      rounded = nullptr;
    }
    if (output != nullptr || rounded != nullptr) {
      convert(piece, input_source(piece), {output, rounded});
    }
    at += stride(piece, Encoding::narrower);
  }
  if (message != nullptr && !chunk.empty()) work_.send_status(message, call_.stream);
}

void Payload::unpack(const Chunk& chunk, const std::byte* message, Encoding encoding) {
  std::size_t at = kFirstPiece;
  for (const Piece& piece : chunk) {
    const Segment& segment = *piece.segment;
    const DType dtype = type_of(segment, encoding);
    const Sinks output = {segment.output_at(piece.first)};
    // In place, this output was read a moment ago.
    const bool cached = call_.reduces() && segment.input == segment.output;
    const bool streaming = !cached && call_.output_bytes >= work_.streaming_bytes;
    if (encoding == Encoding::coded) {
      kernels_.reduce({.sources = std::array{source_in(message + at, piece, encoding)},
                       .factor = call_.plan.late,
                       .out = segment.out,
                       .sinks = output,
                       .count = piece.count,
                       .streaming = streaming,
                       .status = work_.status},
                      call_.stream);
    } else {
      // The owner has looked for inf and NaN already.
      kernels_.convert({.source = dtype == segment.out ? Source{message + at, dtype}
                                                       : packed_source(message + at, dtype),
                        .out = segment.out,
                        .sinks = output,
                        .count = piece.count,
                        .streaming = streaming,
                        .status = work_.status},
                       call_.stream);
    }
    at += stride(piece, encoding);
  }
  if (!chunk.empty()) work_.merge_status(message, call_.stream);
}

// The owner too takes its output from the codes, so that all ranks have the same.
void Payload::finish_lossy(const Piece& piece, std::byte* result) {
  const Segment& segment = *piece.segment;
  const Residuals residuals = call_.plan.owner_residuals(piece.passed);
  if (result == nullptr && residuals.now == nullptr) return finish(piece, nullptr);
  kernels_.compress({.sum = {.sources = sources_,
                             .accum = call_.reduces() ? segment.partial : DType::fp32,
                             .factor = call_.plan.early,
                             .out = segment.out,
                             .sinks = {segment.output_at(piece.first)},
                             .count = piece.count,
                             .status = work_.status},
                     .to = coded_at(result, piece),
                     .late = call_.plan.late,
                     .residuals = residuals},
                    call_.stream);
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
                     .factor_at = call_.factor_at(),
                     .out = segment.out,
                     .sinks = part == 1 ? Sinks{segment.output_at(edges[1]), result} : Sinks{},
                     .count = count,
                     .sum_squares = part == 1 && segment.in_norm,
                     .streaming = call_.streaming,
                     .status = work_.status},
                    call_.stream);
    if (edges[part + 1] == end) return;
    for (Source& source : sources_) {
      source.data = static_cast<const std::byte*>(source.data) + count * width(source.dtype);
    }
  }
}

void Payload::convert(const Piece& piece, const Source& source, Sinks sinks) {
  kernels_.convert({.source = source,
                    .out = piece.segment->out,
                    .sinks = sinks,
                    .count = piece.count,
                    .check_inf = call_.check_inf,
                    .status = work_.status},
                   call_.stream);
}

}  // namespace mpx::detail
