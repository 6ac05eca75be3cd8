#pragma once

#include <cstddef>
#include <cstdint>

namespace mpx::detail {

// Sizes that decide a call's route and its chunks, and never its bits. All ranks use the same.
struct Tuning {
  // Ranks compare this first of all. Raise it with any change to what they send each other.
  std::uint64_t protocol = 5;
  // The most bytes of elements in a message.
  std::size_t shm_slot_bytes = std::size_t{64} << 10;
  std::size_t transport_slot_bytes = std::size_t{256} << 10;
  std::size_t doubling_bytes = std::size_t{64} << 10;
  // On a device each round costs launches, which only megabytes outweigh.
  std::size_t device_slot_bytes = std::size_t{8} << 20;
  std::size_t device_doubling_bytes = std::size_t{256} << 10;
  // The most bytes of elements in all of a transport's slots.
  std::size_t transport_budget = std::size_t{9} << 20;
  std::size_t two_level_budget = std::size_t{36} << 20;  // With those in shared memory.
  std::size_t device_budget = std::size_t{144} << 20;
  // How many hosts, or ranks of one host, a batch reaches at most.
  int window = 32;
  int device_window = 128;
  // What rides with the header: in shared memory from all ranks together, otherwise in a message.
  std::size_t shm_eager_bytes = std::size_t{16} << 10;
  std::size_t transport_eager_bytes = 1024;
  // An output of this size would not stay in cache, so what is gathered into it bypasses the cache.
  std::size_t streaming_bytes = std::size_t{32} << 20;
  // Where the counters of calls and rounds start, so that a test can cross 2^32.
  std::uint64_t first_sequence = 0;
};

}  // namespace mpx::detail
