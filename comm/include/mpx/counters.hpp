#pragma once

#include <chrono>
#include <cstdint>

namespace mpx {

/// What one rank has sent, with mpx's own headers and without the transport's. What it leaves in
/// shared memory counts once for each rank that reads it.
struct Traffic {
  std::uint64_t messages = 0;
  std::uint64_t bytes = 0;
};

/// What one rank of a communicator has done since set-up. A call on a device counts when it is
/// queued, and a graph's replays do not count. An asynchronous call is in `calls` at once, and in
/// the rest as it runs.
struct Counters {
  /// Collectives, those that were refused and those of a scaler or an optimizer among them.
  std::uint64_t calls = 0;
  Traffic within_host = {};
  Traffic between_hosts = {};
  /// How long the calling thread has waited for other ranks and for the transport, with a wait that
  /// is still going on. It leaves out the first microseconds of a wait in shared memory, and the
  /// waits of a device's streams.
  std::chrono::duration<double> waiting = {};
};

}  // namespace mpx
