#include "algorithms/recursive_doubling.hpp"

#include <bit>

namespace mpx::detail {

RecursiveDoubling::RecursiveDoubling(Payload& payload, Link& link, std::size_t message_bytes)
    : payload_(payload),
      call_(payload.call()),
      link_(link),
      levels_(butterfly(call_.rank, call_.size)),
      capacity_(message_bytes),
      mine_(link.allocate(2 * capacity_)),
      theirs_(mine_ + capacity_),
      chunkers_(call_.size),
      chunks_(call_.size),
      bounds_(call_.size + 1) {}

bool RecursiveDoubling::beats_direct(const Topology& topology) const {
  // A message costs about as much as this many more bytes in it.
  constexpr std::size_t kMessageBytes = 4096;
  const std::size_t n = call_.size;
  const std::size_t levels = std::bit_width(n - 1);
  const bool two_phases =
      call_.collective == Collective::allreduce || call_.collective == Collective::broadcast;
  std::size_t whole = 0;
  std::size_t direct = 0;
  for (const Segment& s : call_.segments) {
    whole += s.count * width(call_.reduces() ? s.partial : s.narrower);
    direct += s.count * width(call_.reduces() ? s.in : s.narrower);
    if (two_phases) direct += s.count * width(s.out);
  }
  if (whole > capacity_) return false;              // Its rounds do not overlap.
  if (call_.memory == Memory::device) return true;  // At this size only launches count.

  // An allgather's levels add up to the whole. A direct reduce_scatter ends with the flag's levels.
  const std::size_t doubling =
      call_.collective == Collective::allgather ? whole / n * (n - 1) : whole * levels;
  // A host's ranks share what it sends, and each phase has a step within the host.
  const std::size_t hosts = topology.hosts();
  std::size_t messages = (two_phases ? 2 : 1) * (topology.hierarchical() ? hosts : hosts - 1);
  if (call_.collective == Collective::reduce_scatter) messages += levels;
  return doubling + levels * kMessageBytes < direct / n * (hosts - 1) + messages * kMessageBytes;
}

bool RecursiveDoubling::run() {
  const bool single = start(capacity_);
  for (bool last = single;; last = plan(capacity_)) {
    run_round();
    if (last) return single;
  }
}

void RecursiveDoubling::share_status() {
  for (const Level& level : levels_) {
    payload_.send_status(mine_);
    trade(link_, level, {mine_, sizeof(StatusData)}, {theirs_, sizeof(StatusData)}, call_.stream);
    payload_.merge_status(theirs_);
  }
}

bool RecursiveDoubling::start(std::size_t room) {
  owners_ = call_.reduces() ? 1 : call_.size;
  const Form form = call_.reduces() ? &Segment::partial : &Segment::narrower;
  for (std::size_t owner = 0; owner < owners_; ++owner) {
    chunkers_[owner].start(call_, call_.reduces() ? Cut::whole : Cut::slices,
                           static_cast<int>(owner), {form, form, form});
  }
  return plan(room);
}

bool RecursiveDoubling::plan(std::size_t room) {
  const Form form = call_.reduces() ? &Segment::partial : &Segment::narrower;
  bool last = true;
  for (std::size_t owner = 0; owner < owners_; ++owner) {
    chunkers_[owner].next(room - bounds_[owner], chunks_[owner]);
    bounds_[owner + 1] = bounds_[owner] + message_span(chunks_[owner], form);
    last = last && chunkers_[owner].done();
  }
  return last;
}

void RecursiveDoubling::run_round() {
  load(mine_);
  for (const Level& level : levels_) {
    trade(link_, level, part(mine_, level.mine), part(theirs_, level.theirs), call_.stream);
    merge(level, mine_, theirs_);
  }
  store(mine_);
}

// The bytes of a message that hold what a group knows.
std::span<std::byte> RecursiveDoubling::part(std::byte* message, RankRange group) const {
  if (call_.reduces()) return {message, bounds_[1]};
  return {message + bounds_[group.begin], message + bounds_[group.end]};
}

void RecursiveDoubling::load(std::byte* mine) {
  if (call_.reduces()) {
    payload_.begin_partial(chunks_[0], mine);
  } else {
    payload_.share(chunks_[call_.rank], mine + bounds_[call_.rank], false);
  }
}

void RecursiveDoubling::merge(const Level& level, std::byte* mine, const std::byte* theirs) {
  if (!call_.reduces()) {
    const std::span news = part(mine, level.theirs);
    payload_.copy(news.data(), theirs + bounds_[level.theirs.begin], news.size());
  } else if (level.mine.begin < level.theirs.begin) {
    payload_.add_partials(chunks_[0], mine, theirs, mine);
  } else {
    payload_.add_partials(chunks_[0], theirs, mine, mine);
  }
}

void RecursiveDoubling::store(const std::byte* mine) {
  if (call_.reduces()) {
    payload_.finish_partial(chunks_[0], mine);
    return;
  }
  for (std::size_t owner = 0; owner < owners_; ++owner) {
    payload_.unpack(chunks_[owner], mine + bounds_[owner], &Segment::narrower);
  }
}

}  // namespace mpx::detail
