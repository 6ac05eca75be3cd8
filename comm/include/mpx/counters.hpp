#pragma once

#include <chrono>
#include <cstdint>

namespace mpx {

/// The messages and bytes that one rank has sent. They include mpx's headers but not the
/// transport's. Data written to shared memory counts once for each rank that reads it.
struct Traffic {
  std::uint64_t messages = 0;
  std::uint64_t bytes = 0;
};

/// The activity of one rank since its communicator was created. A call on device memory counts when
/// it is queued, and CUDA graph replays do not count. An asynchronous call enters `calls` at once,
/// and the other fields as it runs.
struct Counters {
  /// The number of collectives, including refused ones and those that a scaler or an optimizer
  /// makes.
  std::uint64_t calls = 0;
  Traffic within_host = {};
  Traffic between_hosts = {};
  /// The time that the calling thread has waited for other ranks and for the transport, including a
  /// wait in progress. It excludes the first microseconds of a wait in shared memory, and waits on
  /// a GPU's streams.
  std::chrono::duration<double> waiting = {};
};

}  // namespace mpx
