#include "direct.hpp"

#include <algorithm>

namespace mpx::detail {

Direct::Direct(Payload& payload, Mailbox& mailbox, bool relay)
    : payload_(payload),
      call_(payload.call()),
      mailbox_(mailbox),
      relay_(relay),
      cursors_(call_.size),
      outgoing_(call_.size),
      incoming_(call_.size),
      parcels_(call_.size) {
  for (auto& round : rounds_) round.resize(call_.size);
}

void Direct::run() {
  reduce_phase_ = call_.reduces() || (relay_ && call_.collective == Collective::broadcast);
  gather_phase_ = call_.collective != Collective::reduce_scatter && call_.size > 1;
  result_form_ = reduce_phase_ ? &Segment::out : &Segment::narrower;
  const bool both = reduce_phase_ && gather_phase_;
  const Cut cut =
      reduce_phase_ && call_.collective != Collective::reduce_scatter ? Cut::even : Cut::slices;
  const Form first_form = reduce_phase_ ? &Segment::in : result_form_;
  for (int owner = 0; owner < call_.size; ++owner) {
    cursors_[owner].start(call_, cut, owner, first_form, gather_phase_ ? result_form_ : first_form);
  }
  const auto same_width = [](const Segment& s) { return width(s.in) == width(s.out); };
  mailbox_.begin(both && call_.reduces() &&
                     std::all_of(call_.segments.begin(), call_.segments.end(), same_width),
                 call_.stream);

  // Each stage is a round behind the one before it.
  const std::size_t produce_lag = reduce_phase_ ? 1 : 0;
  const std::size_t collect_lag = produce_lag + 1;
  std::size_t planned = 0;
  for (std::size_t step = 0; step < planned + collect_lag || step == 0; ++step) {
    if (step == planned && plan(step)) {
      ++planned;
      if (reduce_phase_) contribute(step);
    }
    const auto due = [&](std::size_t lag) { return step >= lag && step - lag < planned; };
    if (due(produce_lag)) produce(step - produce_lag);
    if (due(collect_lag) && gather_phase_) collect(step - collect_lag);
  }
}

void Direct::share_status() {
  mailbox_.begin(false, call_.stream);
  payload_.send_status(mailbox_.take(Phase::gather, 0, call_.rank));
  std::fill(outgoing_.begin(), outgoing_.end(), sizeof(StatusData));
  mailbox_.publish(Phase::gather, 0, outgoing_, outgoing_);
  for (int peer = 0; peer < call_.size; ++peer) {
    if (peer != call_.rank) payload_.merge_status(mailbox_.view(Phase::gather, 0, peer));
  }
  mailbox_.release(Phase::gather, 0);
}

// Every rank plans for every owner, so all see the same rounds. Returns false after the last.
bool Direct::plan(std::size_t round) {
  if (std::all_of(cursors_.begin(), cursors_.end(), [](const Cursor& c) { return c.done(); })) {
    return false;
  }
  for (int owner = 0; owner < call_.size; ++owner) {
    cursors_[owner].next(mailbox_.slot_bytes(), chunks(round)[owner]);
  }
  return true;
}

bool Direct::contributes(int rank) const { return call_.reduces() || rank == call_.root; }

void Direct::contribute(std::size_t round) {
  const std::size_t own_bytes = parcel_bytes(chunks(round)[call_.rank], &Segment::in);
  for (int distance = 1; distance < call_.size; ++distance) {
    const int peer = (call_.rank + distance) % call_.size;
    const Chunk& chunk = chunks(round)[peer];
    incoming_[peer] = contributes(peer) ? own_bytes : 0;
    outgoing_[peer] = contributes(call_.rank) ? parcel_bytes(chunk, &Segment::in) : 0;
    if (outgoing_[peer] != 0) payload_.pack(chunk, mailbox_.take(Phase::reduce, round, peer));
  }
  mailbox_.publish(Phase::reduce, round, outgoing_, incoming_);
}

void Direct::produce(std::size_t round) {
  const Chunk& own = chunks(round)[call_.rank];
  if (!own.empty()) {
    for (int peer = 0; reduce_phase_ && peer < call_.size; ++peer) {
      if (peer == call_.rank || !contributes(peer)) continue;
      parcels_[peer] = mailbox_.view(Phase::reduce, round, peer);
    }
    std::byte* result = gather_phase_ ? mailbox_.take(Phase::gather, round, call_.rank) : nullptr;
    if (reduce_phase_) {
      payload_.reduce(own, parcels_, result);
    } else {
      payload_.share(own, result, true);
    }
  }
  if (reduce_phase_) mailbox_.release(Phase::reduce, round);
  if (!gather_phase_) return;
  for (int peer = 0; peer < call_.size; ++peer) {
    incoming_[peer] = parcel_bytes(chunks(round)[peer], result_form_);
  }
  std::fill(outgoing_.begin(), outgoing_.end(), incoming_[call_.rank]);
  mailbox_.publish(Phase::gather, round, outgoing_, incoming_);
}

void Direct::collect(std::size_t round) {
  for (int distance = 1; distance < call_.size; ++distance) {
    const int owner = (call_.rank + distance) % call_.size;
    const Chunk& chunk = chunks(round)[owner];
    if (chunk.empty()) continue;
    payload_.unpack(chunk, mailbox_.view(Phase::gather, round, owner), result_form_);
  }
  mailbox_.release(Phase::gather, round);
}

}  // namespace mpx::detail
