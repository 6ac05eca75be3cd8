#include "peer/plan.hpp"

#include <algorithm>
#include <bit>

#include "message/message.hpp"

namespace mpx::detail {
namespace {

// The smallest piece, in bytes, that is worth another block. A one-shot is bound by latency. Other
// calls are bound by bandwidth, of which each piece's signals take a little.
constexpr std::size_t kLeastOneShotPiece = std::size_t{2} << 10;
constexpr std::size_t kLeastPiece = std::size_t{8} << 10;
constexpr std::size_t kPieceUnit = 16;  // In elements: a whole vector of any type.

constexpr std::size_t divide_up(std::size_t value, std::size_t unit) {
  return round_up(value, unit) / unit;
}

}  // namespace

PeerPlan::PeerPlan(const Call& call, const PeerShape& shape, std::size_t one_shot_bytes)
    : call_(call), owners_(owners_of(call, one_shot_bytes)), piece_elements_(choose_piece(shape)) {}

PeerPlan::Owners PeerPlan::owners_of(const Call& call, std::size_t one_shot_bytes) {
  if (call.collective != Collective::reduce_scatter && call.collective != Collective::allgather)
    return call.bytes(Encoding::input) <= one_shot_bytes ? Owners::all : Owners::in_turn;
  return call.ownership.empty() && call.bounds.empty() ? Owners::equal : Owners::listed;
}

// All owners get as many pieces, and so do all blocks.
std::uint32_t PeerPlan::choose_piece(const PeerShape& shape) const {
  std::size_t elements = call_.elements();
  std::size_t widest = 1;
  for (const Segment& segment : call_.segments)
    widest = std::max({widest, width(segment.in), width(segment.out)});
  if (owners_ != Owners::all) elements = divide_up(elements, call_.size);
  const std::size_t least = owners_ == Owners::all ? kLeastOneShotPiece : kLeastPiece;
  std::size_t pieces =
      std::max(divide_up(elements * widest, shape.slot_bytes),
               std::clamp<std::size_t>(elements * widest / least, 1, shape.blocks));
  if (pieces > shape.blocks) pieces = round_up(pieces, shape.blocks);
  return static_cast<std::uint32_t>(round_up(divide_up(elements, pieces), kPieceUnit));
}

Range PeerPlan::range_of(const Slice& slice) const {
  const bool whole = owners_ == Owners::all || owners_ == Owners::in_turn;
  return call_.owned(*slice.segment, whole ? Cut::whole : Cut::slices, slice.owner);
}

PeerPlan::Slice PeerPlan::peek() {
  const std::size_t each = owners_ == Owners::listed ? call_.size : 1;
  for (; cursor_ < call_.segments.size() * each; ++cursor_) {
    const Slice slice = {&call_.segments[cursor_ / each], static_cast<int>(cursor_ % each)};
    if (range_of(slice).size() != 0) return slice;
  }
  return {};
}

PeerJob PeerPlan::job_of(const Slice& slice) const {
  const Segment& segment = *slice.segment;
  const Range range = range_of(slice);
  const float* const weight_at = segment.multiplier.pointer();
  PeerJob job = {.input = segment.input,
                 .output = segment.output,
                 .weight = weight_at != nullptr
                               ? reinterpret_cast<std::uintptr_t>(weight_at)
                               : std::bit_cast<std::uint32_t>(segment.multiplier.value()),
                 .count = range.size() & ((std::uint64_t{1} << 54) - 1),
                 .in_width = width(segment.in) & 7U,
                 .out_width = width(segment.out) & 7U,
                 .weight_is_address = weight_at != nullptr,
                 .in_norm = segment.in_norm && call_.reduces(),
                 .end = 0,
                 .in = segment.in,
                 .out = segment.out,
                 .accum = call_.reduces() ? segment.partial : DType::fp32};
  // The other of the two is a slice already, which only its owner has.
  if (call_.collective == Collective::reduce_scatter) job.input = segment.input_at(range.begin);
  if (call_.collective == Collective::allgather) job.output = segment.output_at(range.begin);
  return job;
}

void PeerPlan::describe(PeerLaunch& launch) const {
  const bool scatters = call_.collective == Collective::reduce_scatter;
  launch.factor = call_.reduces() ? call_.factor : 1;
  launch.factor_at = call_.factor_at();
  launch.op = call_.op == Op::mean ? Op::sum : call_.op;
  launch.check_inf = call_.check_inf;
  launch.scatterer = call_.reduces() ? PeerLaunch::kAll : PeerLaunch::kNobody;
  if (call_.collective == Collective::broadcast)
    launch.scatterer = static_cast<std::uint8_t>(call_.root);
  launch.one_shot = owners_ == Owners::all;
  launch.gathers = !launch.one_shot && !scatters;
  launch.sliced_input = owners_ == Owners::equal && scatters;
  launch.sliced_output = owners_ == Owners::equal && !scatters;
  launch.stride = static_cast<std::uint8_t>(owners_ == Owners::in_turn ? call_.size : 1);
  launch.piece_elements = piece_elements_;
}

bool PeerPlan::next(PeerLaunch& launch) {
  describe(launch);
  std::array<Slice, PeerLaunch::kMostJobs> slices;  // NOLINT(*-member-init): filled as far as used.
  std::size_t taken = 0;
  for (; taken < slices.size() && (slices[taken] = peek()).segment != nullptr; ++taken) ++cursor_;

  // Unless they are listed, all slices count as rank 0's here.
  std::uint32_t pieces = 0;
  launch.job_count = 0;
  for (int owner = 0; owner < call_.size; ++owner) {
    launch.firsts[owner] = owners_ == Owners::listed    ? pieces
                           : owners_ == Owners::in_turn ? owner
                                                        : 0;
    for (const Slice& slice : std::span(slices).first(taken)) {
      if (slice.owner != owner) continue;
      PeerJob& job = launch.jobs[launch.job_count++] = job_of(slice);
      job.end = pieces += static_cast<std::uint32_t>(divide_up(job.count, piece_elements_));
    }
    launch.ends[owner] = pieces;
    const std::size_t own = pieces - std::min(pieces, launch.firsts[owner]);
    launch.most_pieces = std::max(owner == 0 ? 0 : launch.most_pieces,
                                  static_cast<std::uint32_t>(divide_up(own, launch.stride)));
  }
  return peek().segment == nullptr;
}

std::size_t PeerPlan::bytes_sent() const {
  const std::size_t peers = call_.size - 1;
  const bool scatters = call_.collective != Collective::allgather && call_.contributes(call_.rank);
  std::size_t bytes = 0;
  for (const Segment& segment : call_.segments) {
    if (owners_ == Owners::all) {
      bytes += scatters ? peers * segment.count * width(segment.in) : 0;
      continue;
    }
    const std::size_t own = owners_ == Owners::in_turn
                                ? segment.count / call_.size
                                : call_.owned(segment, Cut::slices, call_.rank).size();
    if (scatters) bytes += (segment.count - own) * width(segment.in);
    if (call_.collective != Collective::reduce_scatter) bytes += peers * own * width(segment.out);
  }
  return bytes;
}

}  // namespace mpx::detail
