#pragma once

#include <cstddef>
#include <cstdint>

namespace mpx::detail {

// Sizes that decide a call's algorithm and its chunks, and never its outputs. All ranks use the
// same. settings.cpp gives each an environment variable.
struct Tuning {
  // Ranks compare this first of all. Raise it with any change to what they send each other.
  std::uint64_t protocol = 10;
  // The most bytes of elements in a message.
  std::size_t shm_slot_bytes = 64 << 10;
  std::size_t transport_slot_bytes = 256 << 10;
  std::size_t doubling_bytes = 64 << 10;
  // On a device each round costs launches, which only megabytes outweigh.
  std::size_t device_slot_bytes = 8 << 20;
  std::size_t device_doubling_bytes = 256 << 10;
  // The peer kernel's blocks, which leave most of a GPU to the backward pass, and its pieces.
  std::size_t peer_blocks = 32;
  std::size_t peer_slot_bytes = 32 << 10;
  std::size_t peer_one_shot_bytes = 256 << 10;
  // The most bytes of elements in all of a rank's slots. In shared memory, more would only push
  // each other out of the cache.
  std::size_t shm_budget_bytes = 2 << 20;
  std::size_t transport_budget_bytes = 9 << 20;
  std::size_t hierarchical_budget_bytes = 36 << 20;
  std::size_t device_budget_bytes = 144 << 20;
  // How many hosts, or ranks of one host, a batch reaches at most.
  std::size_t window = 32;
  std::size_t device_window = 128;
  // What the handshake carries: in shared memory from all ranks together, otherwise in a message.
  std::size_t shm_eager_bytes = 16 << 10;
  std::size_t transport_eager_bytes = 1024;
  // Up to this many remote peers, a rank sends each its header directly, with its first data.
  std::size_t handshake_peers = 16;
  // More hosts than this form groups.
  std::size_t ungrouped_hosts = 32;
  // A smaller call is not packed, since its labels would cost more than packing saves.
  std::size_t packing_bytes = 512 << 10;
  // An output of this size would not stay in cache, so what is gathered into it bypasses the cache.
  std::size_t streaming_bytes = 16 << 20;
  // To the selector, a message costs as much as this many more bytes in it.
  std::size_t message_cost_bytes = 4096;
  // Over TCP, Open MPI sends 64 KiB or more only once the receiver has answered. That answer waits
  // behind the receiver's own data, so the two directions of a link would take turns.
  std::size_t mpi_message_bytes = 63 << 10;
  // Where the counters of calls and rounds start, so that a test can cross 2^32.
  std::uint64_t first_sequence = 0;
};

}  // namespace mpx::detail
