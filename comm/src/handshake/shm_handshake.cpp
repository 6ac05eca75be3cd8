#include "handshake/shm_handshake.hpp"

namespace mpx::detail {

ShmHandshake::ShmHandshake(Arena& arena, Payload& payload, std::uint64_t first_sequence)
    : arena_(arena),
      payload_(payload),
      call_(payload.call()),
      sequence_(first_sequence),
      chunks_(call_.size),
      messages_(call_.size) {}

bool ShmHandshake::board() {
  form_ = call_.reduces() ? &Segment::in : &Segment::narrower;
  const int owners = call_.reduces() ? 1 : call_.size;
  for (int owner = 0; owner < owners; ++owner) {
    Chunker chunker;
    chunker.start(call_, call_.reduces() ? Cut::whole : Cut::slices, owner, {form_, form_, form_});
    chunker.next(arena_.notice_bytes() - kApart, chunks_[owner]);
    if (!chunker.done()) return false;
  }
  return true;
}

Header ShmHandshake::exchange(const Header& header, bool riding) {
  const std::uint64_t sequence = ++sequence_;
  const auto notice = [&](int rank) {
    return reinterpret_cast<Notice*>(arena_.notice(rank, sequence % 2));
  };
  // The room for riders changes hands as a channel's slots do, so that its last reader writes it.
  const auto turn = static_cast<int>(sequence / 2 % call_.size);
  const auto rider = [&](int rank) {
    const int keeper = rank + turn < call_.size ? rank + turn : rank + turn - call_.size;
    return arena_.notice(keeper, sequence % 2) + kApart;
  };

  if (riding && call_.reduces()) payload_.pack(chunk_of(call_.rank), rider(call_.rank));
  if (riding && !call_.reduces()) payload_.share(chunk_of(call_.rank), rider(call_.rank), false);
  notice(call_.rank)->header = header;
  notice(call_.rank)->sequence.store(sequence, std::memory_order_release);

  count(arena_.link().counters().within_host, call_.size - 1,
        sizeof(Header) + (riding ? message_bytes(chunk_of(call_.rank), form_) : 0));

  Header merged = header;
  for (int peer = 0; peer < call_.size; ++peer) {
    if (peer == call_.rank) continue;
    messages_[peer].message = rider(peer);
    const std::size_t bytes = riding ? message_bytes(chunk_of(peer), form_) : 0;
    arena_.wait(peer, [&](int rank) {
      return notice(rank)->sequence.load(std::memory_order_acquire) == sequence;
    });
    prefetch(messages_[peer].message, bytes);
    merged.merge(notice(peer)->header);
  }
  if (riding && merged.refused == 0) finish_rider();
  return merged;
}

void ShmHandshake::finish_rider() {
  if (call_.reduces()) {
    payload_.reduce(chunks_[0], messages_, nullptr);
    return;
  }
  // Not from its own message, whose lines the peers are taking.
  payload_.share(chunks_[call_.rank], nullptr, true);
  for (int owner = 0; owner < call_.size; ++owner) {
    if (owner != call_.rank) payload_.unpack(chunks_[owner], messages_[owner].message, form_);
  }
}

}  // namespace mpx::detail
