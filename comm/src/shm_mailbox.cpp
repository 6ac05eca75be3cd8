#include "shm_mailbox.hpp"

#include <algorithm>

namespace mpx::detail {
namespace {

constexpr auto kPublished = &Arena::Progress::published;
constexpr auto kReleased = &Arena::Progress::released;

}  // namespace

ShmMailbox::ShmMailbox(Arena& arena, std::uint64_t first_round)
    : arena_(arena),
      rank_(arena.roster().rank),
      size_(arena.roster().size),
      base_(first_round),
      end_(first_round) {}

void ShmMailbox::begin(bool overwrite, Stream /*stream*/) {
  overwrite_ = overwrite;
  base_ = end_;
}

std::byte* ShmMailbox::take(Phase phase, std::size_t round, int owner) {
  const int keeper = phase == Phase::reduce ? rank_ : holder(owner);
  // Whoever read the slot kDepth rounds ago must have released it. Earlier calls are over. A
  // result written over a parcel has the slot already.
  if (round >= kDepth && keeper == rank_) {
    if (phase == Phase::reduce) await(kReleased, Phase::reduce, round - kDepth, owner);
    for (int peer = 0; holder(owner) == rank_ && peer < size_; ++peer) {
      if (peer != rank_ && peer != owner) await(kReleased, Phase::gather, round - kDepth, peer);
    }
  }
  return arena_.slot(keeper, owner, round % kDepth);
}

void ShmMailbox::publish(Phase phase, std::size_t round, std::span<const std::size_t> /*outgoing*/,
                         std::span<const std::size_t> /*incoming*/) {
  end_ = std::max(end_, base_ + round + 1);
  advance(kPublished, phase, round);
}

const std::byte* ShmMailbox::view(Phase phase, std::size_t round, int peer) {
  await(kPublished, phase, round, peer);
  return phase == Phase::reduce ? arena_.slot(peer, rank_, round % kDepth)
                                : arena_.slot(holder(peer), peer, round % kDepth);
}

void ShmMailbox::release(Phase phase, std::size_t round) { advance(kReleased, phase, round); }

void ShmMailbox::advance(Counters counters, Phase phase, std::size_t round) {
  (arena_.progress(rank_).*counters)[static_cast<std::size_t>(phase)].store(
      base_ + round + 1, std::memory_order_release);
}

void ShmMailbox::await(Counters counters, Phase phase, std::size_t round, int peer) const {
  const auto reached = [&](int rank) {
    const Counter& counter = (arena_.progress(rank).*counters)[static_cast<std::size_t>(phase)];
    return counter.load(std::memory_order_acquire) > base_ + round;
  };
  arena_.wait(peer, reached);
}

}  // namespace mpx::detail
