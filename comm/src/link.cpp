#include "link.hpp"

#include <mutex>
#include <utility>

namespace mpx::detail {

Link::Link(std::shared_ptr<Transport> transport, Kernels& kernels, const Roster& roster)
    : transport_(std::move(transport)), kernels_(kernels), roster_(roster) {}

std::byte* Link::allocate(std::size_t bytes) {
  memory_.push_back(kernels_.allocate(bytes));
  allocated_ += bytes;
  return memory_.back().get();
}

void Link::send(int peer, const void* data, std::size_t bytes) {
  if (bytes != 0) sends_.push_back({peer, data, bytes});
}

void Link::receive(int peer, void* data, std::size_t bytes) {
  if (bytes != 0) receives_.push_back({peer, data, bytes});
}

Link::Ticket Link::post(Stream stream) {
  if (sends_.empty() && receives_.empty()) return {};
  const Ticket ticket{transport_->post(sends_, receives_, stream), true};
  sends_.clear();
  receives_.clear();
  return ticket;
}

void Link::wait(Ticket& ticket, Stream stream) {
  if (!std::exchange(ticket.open, false)) return;
  const auto deadline = std::chrono::steady_clock::now() + roster_.timeout;
  std::vector<int> late = transport_->wait(ticket.batch, stream, deadline);
  if (!late.empty()) roster_.throw_timeout(std::move(late));
}

void Link::post_and_wait(Stream stream) {
  Ticket ticket = post(stream);
  wait(ticket, stream);
}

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
