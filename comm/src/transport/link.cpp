#include "transport/link.hpp"

#include <mutex>

namespace mpx::detail {

Link::Link(Kernels& kernels, const Group& group, Counters& counters, std::size_t window)
    : kernels_(kernels), group_(group), counters_(counters), window_(window) {
  open_.reserve(kRequestsPerPlace * window + 1);
  sends_.reserve(2 * static_cast<std::size_t>(group.size));
  receives_.reserve(2 * static_cast<std::size_t>(group.size));
}

std::byte* Link::allocate(std::size_t bytes) {
  memory_.push_back(kernels_.allocate(bytes));
  allocated_ += bytes;
  return memory_.back().get();
}

void Link::send(int peer, const void* data, std::size_t bytes) {
  if (bytes != 0) advance(traffic_to(peer).messages, 1);
  send_more(peer, data, bytes);
}

void Link::send_more(int peer, const void* data, std::size_t bytes) {
  if (bytes == 0) return;
  sends_.push_back({peer, data, bytes});
  advance(traffic_to(peer).bytes, bytes);
}

void Link::receive(int peer, void* data, std::size_t bytes) {
  if (bytes != 0) receives_.push_back({peer, data, bytes});
}

// All ranks post their batches in one order, so waiting for an earlier one cannot deadlock.
Link::Ticket Link::post(Stream stream) {
  const std::size_t requests = sends_.size() + receives_.size();
  if (requests == 0) return 0;
  while (!open_.empty() && open_requests_ + requests > kRequestsPerPlace * window_)
    wait(closed_ + 1, stream);
  open_.push_back({start(sends_, receives_, stream), requests});
  open_requests_ += requests;
  sends_.clear();
  receives_.clear();
  return closed_ + open_.size();
}

void Link::wait(Ticket ticket, Stream stream) {
  for (; closed_ < ticket; ++closed_) {
    finish(open_.front().batch, stream);
    open_requests_ -= open_.front().requests;
    open_.erase(open_.begin());
  }
}

void Link::keep_memory_forever() noexcept {
  // It stays reachable until the process ends, and moving it there allocates nothing.
  static union Kept {
    Kept() : blocks() {}
    ~Kept() {}
    decltype(memory_) blocks;
  } kept;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  kept.blocks.splice(kept.blocks.end(), memory_);
}

}  // namespace mpx::detail
