#include "algorithms/local_exchange.hpp"

#include <algorithm>

namespace mpx::detail {

Neighbours::Neighbours(Payload& payload, const HostLayout& layout, Mailbox& mailbox)
    : payload_(payload),
      call_(payload.call()),
      layout_(layout),
      mailbox_(mailbox),
      index_(layout.index_on_host(layout.rank())),
      size_(static_cast<int>(layout.neighbours().size())),
      outgoing_(size_),
      incoming_(size_),
      inputs_(size_) {}

void Neighbours::begin() { mailbox_.begin(/*overwrite=*/false, call_.stream); }

bool Neighbours::contributes(int neighbour) const {
  return call_.reduces() || layout_.neighbours()[neighbour] == call_.root;
}

std::size_t Neighbours::slot_use(int neighbour, std::span<const Chunk> chunks, Form form) const {
  std::size_t bytes = 0;
  for (const int owner : layout_.duties(neighbour)) bytes += parcel_span(chunks[owner], form);
  return bytes;
}

void Neighbours::send_inputs(std::size_t round, std::span<const Chunk> chunks) {
  const std::size_t own_bytes = slot_use(index_, chunks, &Segment::in);
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = (index_ + distance) % size_;
    incoming_[peer] = contributes(peer) ? own_bytes : 0;
    outgoing_[peer] = contributes(index_) ? slot_use(peer, chunks, &Segment::in) : 0;
    if (outgoing_[peer] == 0) continue;
    std::byte* parcel = mailbox_.take(Phase::reduce, round, peer);
    for (const int owner : layout_.duties(peer)) {
      payload_.pack(chunks[owner], parcel);
      parcel += parcel_span(chunks[owner], &Segment::in);
    }
  }
  mailbox_.publish(Phase::reduce, round, outgoing_, incoming_);
}

std::span<const Contribution> Neighbours::next_inputs(std::size_t round, const Chunk& chunk) {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != index_ && contributes(peer))
      inputs_[peer].parcel = mailbox_.view(Phase::reduce, round, peer) + read_;
  }
  read_ += parcel_span(chunk, &Segment::in);
  return inputs_;
}

void Neighbours::release_inputs(std::size_t round) {
  read_ = 0;
  mailbox_.release(Phase::reduce, round);
}

void Neighbours::send_results(std::size_t round, std::span<const Chunk> chunks,
                              std::span<const std::byte* const> results, Form form) {
  for (int peer = 0; peer < size_; ++peer) incoming_[peer] = slot_use(peer, chunks, form);
  std::fill(outgoing_.begin(), outgoing_.end(), incoming_[index_]);
  if (incoming_[index_] != 0) {
    std::byte* parcel = mailbox_.take(Phase::gather, round, index_);
    for (std::size_t duty = 0; duty < results.size(); ++duty) {
      const Chunk& chunk = chunks[layout_.duties()[duty]];
      payload_.copy(parcel, results[duty], parcel_bytes(chunk, form));
      parcel += parcel_span(chunk, form);
    }
  }
  mailbox_.publish(Phase::gather, round, outgoing_, incoming_);
}

void Neighbours::take_results(std::size_t round, std::span<const Chunk> chunks, Form form) {
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = (index_ + distance) % size_;
    if (slot_use(peer, chunks, form) == 0) continue;
    const std::byte* parcel = mailbox_.view(Phase::gather, round, peer);
    for (const int owner : layout_.duties(peer)) {
      payload_.unpack(chunks[owner], parcel, form);
      parcel += parcel_span(chunks[owner], form);
    }
  }
  mailbox_.release(Phase::gather, round);
}

void Neighbours::share_status() { payload_.share_status(mailbox_, index_, outgoing_); }

}  // namespace mpx::detail
