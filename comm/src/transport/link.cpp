#include "transport/link.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "reduce/runtime/waiting.hpp"
#include "shm/monitor.hpp"

namespace mpx::detail {

Link::Link(std::shared_ptr<Transport> transport, Kernels& kernels, const Group& group,
           Counters& counters, int window, Monitor* monitor)
    : transport_(std::move(transport)),
      kernels_(kernels),
      group_(group),
      counters_(counters),
      window_(window),
      monitor_(monitor) {
  open_.reserve(kRequestsPerPlace * window + 1);
  sends_.reserve(group.size);
  receives_.reserve(group.size);
}

std::byte* Link::allocate(std::size_t bytes) {
  memory_.push_back(kernels_.allocate(bytes));
  allocated_ += bytes;
  return memory_.back().get();
}

void Link::send(int peer, const void* data, std::size_t bytes) {
  if (bytes == 0) return;
  sends_.push_back({peer, data, bytes});
  count(group_.is_local(peer) ? counters_.within_host : counters_.between_hosts, 1, bytes);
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
    wait_for_oldest(stream);
    open_requests_ -= open_.front().requests;
    open_.erase(open_.begin());
  }
}

void Link::wait_for_oldest(Stream stream) {
  const bool in_turns = monitor_ != nullptr && transport_->resumes_waits();
  Transport::Deadline now = Transport::Deadline::clock::now();
  const Transport::Deadline deadline = now + group_.timeout;
  while (true) {
    const bool stop = monitor_ != nullptr && monitor_->must_stop(now);
    const Transport::Deadline until = in_turns ? std::min(deadline, now + kLookEvery) : deadline;
    std::vector<int> late = transport_->wait(open_.front().batch, stream, stop ? now : until);
    const Transport::Deadline before = std::exchange(now, Transport::Deadline::clock::now());
    counters_.waiting += now - before;
    if (late.empty()) return;
    if (!stop && until != deadline) continue;
    if (monitor_ != nullptr) monitor_->throw_late(std::move(late));
    group_.throw_timeout(std::move(late));
  }
}

void Link::post_and_wait(Stream stream) { wait(post(stream), stream); }

void Link::abort() noexcept {
  if (transport_->abort()) return;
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
