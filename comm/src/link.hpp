#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/roster.hpp"
#include "mpx/transport.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// A transport, with a deadline on every wait, and the only memory that it is ever shown.
class Link {
 public:
  Link(std::shared_ptr<Transport> transport, Kernels& kernels, const Roster& roster);

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] Kernels& kernels() const { return kernels_; }

  // The memory lives as long as the transport may touch it.
  std::byte* allocate(std::size_t bytes);
  [[nodiscard]] std::size_t allocated_bytes() const { return allocated_; }

  // These add to the next batch. Messages of no bytes are left out, as they are at the other end.
  void send(int peer, const void* data, std::size_t bytes);
  void receive(int peer, void* data, std::size_t bytes);

  struct Ticket {
    Transport::Batch batch = 0;
    bool open = false;
  };
  Ticket post(Stream stream);
  // Returns at once if the ticket is not open. Throws at the deadline.
  void wait(Ticket& ticket, Stream stream);
  void post_and_wait(Stream stream);

  void abort() noexcept;

 private:
  std::shared_ptr<Transport> transport_;
  Kernels& kernels_;
  const Roster& roster_;
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::size_t allocated_ = 0;
  std::vector<Transport::Send> sends_;
  std::vector<Transport::Receive> receives_;
};

// Keeps `object` until the process ends.
void keep_forever(std::shared_ptr<void> object);

}  // namespace mpx::detail
