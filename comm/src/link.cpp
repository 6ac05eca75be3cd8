#include "link.hpp"

#include <mutex>
#include <utility>

namespace mpx::detail {

Link::Link(std::shared_ptr<Transport> transport, Kernels& kernels, const Roster& roster,
           Counters& counters, int window)
    : transport_(std::move(transport)),
      kernels_(kernels),
      roster_(roster),
      counters_(counters),
      window_(window) {}

std::byte* Link::allocate(std::size_t bytes) {
  memory_.push_back(kernels_.allocate(bytes));
  allocated_ += bytes;
  return memory_.back().get();
}

void Link::send(int peer, const void* data, std::size_t bytes) {
  if (bytes == 0) return;
  sends_.push_back({peer, data, bytes});
  count(roster_.is_neighbour(peer) ? counters_.within_host : counters_.between_hosts, 1, bytes);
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
  open_.push_back({transport_->post(sends_, receives_, stream), requests});
  open_requests_ += requests;
  sends_.clear();
  receives_.clear();
  return closed_ + open_.size();
}

void Link::wait(Ticket ticket, Stream stream) {
  for (; closed_ < ticket; ++closed_) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<int> late = transport_->wait(open_.front().batch, stream, start + roster_.timeout);
    counters_.waiting += std::chrono::steady_clock::now() - start;
    if (!late.empty()) roster_.throw_timeout(std::move(late));
    open_requests_ -= open_.front().requests;
    open_.erase(open_.begin());
  }
}

void Link::post_and_wait(Stream stream) { wait(post(stream), stream); }

void Link::abort() noexcept {
  if (transport_->abort()) return;
  for (const auto& block : memory_) keep_forever(block);
}

void keep_forever(std::shared_ptr<void> object) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(object));
}

}  // namespace mpx::detail
