#include "shm_opening.hpp"

namespace mpx::detail {

ShmOpening::ShmOpening(Arena& arena, Payload& payload, std::uint64_t first_sequence)
    : arena_(arena),
      payload_(payload),
      call_(payload.call()),
      sequence_(first_sequence),
      chunks_(call_.size),
      parcels_(call_.size) {}

bool ShmOpening::board() {
  const Form form = call_.reduces() ? &Segment::in : &Segment::narrower;
  const int owners = call_.reduces() ? 1 : call_.size;
  for (int owner = 0; owner < owners; ++owner) {
    Cursor cursor;
    cursor.start(call_, call_.reduces() ? Cut::whole : Cut::slices, owner, form, form);
    cursor.next(arena_.notice_bytes() - kLine, chunks_[owner]);
    if (!cursor.done()) return false;
  }
  return true;
}

std::uint64_t ShmOpening::exchange(const Header& header, bool riding) {
  const std::uint64_t sequence = ++sequence_;
  const auto bytes = [&](int rank) { return arena_.notice(rank, sequence % 2); };
  const auto notice = [&](int rank) { return reinterpret_cast<Notice*>(bytes(rank)); };

  if (riding && call_.reduces()) payload_.pack(chunks_[0], bytes(call_.rank) + kLine);
  if (riding && !call_.reduces())
    payload_.share(chunks_[call_.rank], bytes(call_.rank) + kLine, false);
  notice(call_.rank)->header = header;
  notice(call_.rank)->sequence.store(sequence, std::memory_order_release);

  Header merged = header;
  for (int peer = 0; peer < call_.size; ++peer) {
    parcels_[peer] = bytes(peer) + kLine;
    if (peer == call_.rank) continue;
    arena_.wait(peer, [&](int rank) {
      return notice(rank)->sequence.load(std::memory_order_acquire) == sequence;
    });
    merged.merge(notice(peer)->header);
  }
  if (!riding || (merged.flags & Header::kRefused) != 0) return merged.flags;

  if (call_.reduces()) {
    payload_.reduce(chunks_[0], parcels_, nullptr);
    return merged.flags;
  }
  for (int owner = 0; owner < call_.size; ++owner) {
    payload_.unpack(chunks_[owner], parcels_[owner], &Segment::narrower);
  }
  return merged.flags;
}

}  // namespace mpx::detail
