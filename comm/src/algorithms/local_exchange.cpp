#include "algorithms/local_exchange.hpp"

#include <algorithm>

namespace mpx::detail {

LocalExchange::LocalExchange(Payload& payload, const Topology& topology, Channel& channel)
    : payload_(payload),
      call_(payload.call()),
      topology_(topology),
      channel_(channel),
      index_(topology.local_rank_of(topology.rank())),
      size_(static_cast<int>(topology.local_ranks().size())),
      outgoing_(size_),
      incoming_(size_),
      inputs_(size_) {}

void LocalExchange::begin() { channel_.begin(/*overwrite=*/false, call_.stream); }

bool LocalExchange::contributes(int neighbour) const {
  return call_.reduces() || topology_.local_ranks()[neighbour] == call_.root;
}

std::size_t LocalExchange::slot_use(int neighbour, std::span<const Chunk> chunks, Form form) const {
  std::size_t bytes = 0;
  for (const int owner : topology_.owners_of(neighbour)) bytes += message_span(chunks[owner], form);
  return bytes;
}

void LocalExchange::send_inputs(std::size_t round, std::span<const Chunk> chunks) {
  const std::size_t own_bytes = slot_use(index_, chunks, &Segment::in);
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = (index_ + distance) % size_;
    incoming_[peer] = contributes(peer) ? own_bytes : 0;
    outgoing_[peer] = contributes(index_) ? slot_use(peer, chunks, &Segment::in) : 0;
    if (outgoing_[peer] == 0) continue;
    std::byte* message = channel_.take(Phase::reduce, round, peer);
    for (const int owner : topology_.owners_of(peer)) {
      payload_.pack(chunks[owner], message);
      message += message_span(chunks[owner], &Segment::in);
    }
  }
  channel_.publish(Phase::reduce, round, outgoing_, incoming_);
}

std::span<const Contribution> LocalExchange::next_inputs(std::size_t round, const Chunk& chunk) {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != index_ && contributes(peer))
      inputs_[peer].message = channel_.view(Phase::reduce, round, peer) + read_;
  }
  read_ += message_span(chunk, &Segment::in);
  return inputs_;
}

void LocalExchange::release_inputs(std::size_t round) {
  read_ = 0;
  channel_.release(Phase::reduce, round);
}

void LocalExchange::send_results(std::size_t round, std::span<const Chunk> chunks,
                                 std::span<const std::byte* const> results, Form form) {
  for (int peer = 0; peer < size_; ++peer) incoming_[peer] = slot_use(peer, chunks, form);
  std::fill(outgoing_.begin(), outgoing_.end(), incoming_[index_]);
  if (incoming_[index_] != 0) {
    std::byte* message = channel_.take(Phase::gather, round, index_);
    for (std::size_t duty = 0; duty < results.size(); ++duty) {
      const Chunk& chunk = chunks[topology_.owners_of()[duty]];
      payload_.copy(message, results[duty], message_bytes(chunk, form));
      message += message_span(chunk, form);
    }
  }
  channel_.publish(Phase::gather, round, outgoing_, incoming_);
}

void LocalExchange::take_results(std::size_t round, std::span<const Chunk> chunks, Form form) {
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = (index_ + distance) % size_;
    if (slot_use(peer, chunks, form) == 0) continue;
    const std::byte* message = channel_.view(Phase::gather, round, peer);
    for (const int owner : topology_.owners_of(peer)) {
      payload_.unpack(chunks[owner], message, form);
      message += message_span(chunks[owner], form);
    }
  }
  channel_.release(Phase::gather, round);
}

void LocalExchange::share_status() { payload_.share_status(channel_, index_, outgoing_); }

}  // namespace mpx::detail
