#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <vector>

#include "mpx/counters.hpp"
#include "mpx/transport.hpp"
#include "reduce/kernels.hpp"
#include "topology/group.hpp"

namespace mpx::detail {

// Batches messages for a transport, puts a deadline on every wait, and owns the transport's scratch
// memory. Posting and waiting allocate nothing. Each subclass enforces the deadline in its own way.
class Link {
 public:
  // A batch is for at most `window` places, and a few such batches are open at a time.
  Link(Kernels& kernels, const Group& group, Counters& counters, std::size_t window);
  virtual ~Link() = default;

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] Kernels& kernels() const { return kernels_; }
  [[nodiscard]] Counters& counters() const { return counters_; }
  [[nodiscard]] int window() const { return static_cast<int>(window_); }
  [[nodiscard]] virtual bool accepts_user_buffers() const { return false; }

  // The memory lives as long as the transport may touch it.
  std::byte* allocate(std::size_t bytes);
  [[nodiscard]] std::size_t allocated_bytes() const { return allocated_; }

  // These add to the next batch. Messages of no bytes are left out, as they are at the other end.
  void send(int peer, const void* data, std::size_t bytes);
  void receive(int peer, void* data, std::size_t bytes);
  // As send(), for a further part of what the counters take for one message.
  void send_more(int peer, const void* data, std::size_t bytes);

  // Batches count from 1. One with no message is not posted, and has the ticket 0.
  using Ticket = std::uint64_t;
  // While too many requests are open, it first waits for the oldest.
  Ticket post(Stream stream);
  // For that batch and all before it. Throws at the deadline.
  void wait(Ticket ticket, Stream stream);
  void post_and_wait(Stream stream) { wait(post(stream), stream); }

  // Whether all that was posted has been waited for, and the transport has not thrown.
  [[nodiscard]] bool is_idle() const {
    return open_.empty() && sends_.empty() && receives_.empty();
  }

 protected:
  virtual Transport::Batch start(std::span<const Transport::Send> sends,
                                 std::span<const Transport::Receive> receives, Stream stream) = 0;
  virtual void finish(Transport::Batch batch, Stream stream) = 0;
  // For a transport that may touch it after an abort.
  void keep_memory_forever() noexcept;

 private:
  // A send and a receive in each of four batches.
  static constexpr std::size_t kRequestsPerPlace = 8;

  struct Open {
    Transport::Batch batch;
    std::size_t requests;
  };

  [[nodiscard]] Traffic& traffic_to(int peer) const {
    return group_.is_local(peer) ? counters_.within_host : counters_.between_hosts;
  }

  Kernels& kernels_;
  const Group& group_;
  Counters& counters_;
  std::size_t window_;
  std::vector<Open> open_;  // Oldest first.
  std::size_t open_requests_ = 0;
  Ticket closed_ = 0;
  std::list<std::shared_ptr<std::byte>> memory_;
  std::size_t allocated_ = 0;
  std::vector<Transport::Send> sends_;
  std::vector<Transport::Receive> receives_;
};

// One thread at a time advances a counter, and any may read it.
inline void advance(std::uint64_t& counter, std::uint64_t by) {
  std::atomic_ref(counter).store(counter + by, std::memory_order_relaxed);
}
inline std::uint64_t read_counter(const std::uint64_t& counter) {
  return std::atomic_ref(const_cast<std::uint64_t&>(counter)).load(std::memory_order_relaxed);
}

inline void count(Traffic& traffic, std::uint64_t messages, std::uint64_t bytes_of_each) {
  advance(traffic.messages, messages);
  advance(traffic.bytes, messages * bytes_of_each);
}

}  // namespace mpx::detail
