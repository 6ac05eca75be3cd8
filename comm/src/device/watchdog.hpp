#pragma once

#include <bit>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/request.hpp"
#include "diagnostics/waits.hpp"
#include "mpx/transport.hpp"
#include "reduce/runtime/device_status.hpp"
#include "topology/group.hpp"

namespace mpx::detail {

// Keeps the deadline that a device's waits cannot: they only order a stream, and the caller may by
// then be blocked inside CUDA.
//
// The stream itself reports through a Heartbeat as it passes each post and each wait. So time spent
// behind the caller's own work does not count, a graph's replays are covered, and the thread that
// watches calls nothing that a capture forbids. A peer kernel reports each wait that takes long. On
// a failure it tells the device first, so that queued kernels write nothing, and then aborts the
// transport, which frees the stream.
class Watchdog {
 public:
  Watchdog(DeviceKernels& kernels, const Group& group, Waits& waits);
  ~Watchdog();

  // Starts watching. The watching thread calls progress(), which throws what has gone wrong, and
  // abort(). The transport must allow both beside any other call. It is null if peer kernels
  // carry everything.
  void watch(std::shared_ptr<Transport> transport);

  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] const std::shared_ptr<Alarm>& alarm() const { return alarm_; }
  [[nodiscard]] Heartbeat& heartbeat() const { return *heartbeat_; }
  // Whether the alarm is raised, or the device knows that it should be.
  bool has_failed();

  // For errors. Until the first call, it is the set-up.
  void name_call(Collective collective, std::uint64_t number);
  // For a peer kernel of that call.
  [[nodiscard]] std::uint64_t call_tag() const { return std::bit_cast<std::uint64_t>(call_); }
  // Gives the guard a new epoch, and marks it if there has been a failure.
  void next_epoch(Stream stream) { tick({.listen = true, .next_epoch = true}, stream); }
  // Tells the host what the guard says by then.
  void report(Stream stream) { tick({}, stream); }
  // Before a batch is posted, and after the stream has been made to wait for the oldest.
  void note_post(std::span<const Transport::Send> sends,
                 std::span<const Transport::Receive> receives, Stream stream);
  void note_wait(Stream stream);

  // Raises the alarm for an error that the caller has got already.
  void fail(const Error& error);

 private:
  // What a stream waits for. It travels as a tick's tag, which is 0 if there is nothing.
  struct Tag {
    std::uint64_t peers : 16;  // One more than its index in `peer_lists_`.
    std::uint64_t collective : 8 * sizeof(Collective);
    std::uint64_t number : 40;  // 0 in the set-up.
  };

  // A word of the heartbeat, as the watching thread has seen it.
  struct Seen {
    // How long it has been `now`.
    std::chrono::nanoseconds lasted(std::uint64_t now);

    std::uint64_t word = 0;
    Transport::Deadline since;
  };

  void tick(Tick tick, Stream stream);
  void run();
  // The wait that a stream is in, if any.
  struct Stall {
    Tag call = {};
    std::chrono::nanoseconds waited{};
    std::vector<int> late = {};
  };
  Stall stall_of_transport();
  Stall stall_of_peers();
  // It reports a long wait, and throws what has gone wrong.
  void look();
  [[noreturn]] static void throw_in(Tag call, const Error& error);

  DeviceKernels& kernels_;
  const Group& group_;
  Waits& waits_;
  std::shared_ptr<Alarm> alarm_ = std::make_shared<Alarm>();
  std::shared_ptr<Heartbeat> heartbeat_;
  std::shared_ptr<Transport> transport_;

  Tag call_ = {};
  std::uint32_t ticks_ = 0;
  std::vector<std::uint16_t> open_;  // The peers of each open batch, oldest first.
  std::vector<int> peers_;

  std::chrono::nanoseconds reported_{};  // How long the wait was at its last report.
  Seen progress_;
  std::vector<Seen> stalls_ = std::vector<Seen>(heartbeat_->stalls.size());

  std::mutex mutex_;  // For what follows.
  std::condition_variable wake_;
  bool stopping_ = false;
  std::map<std::vector<int>, std::uint16_t> peer_indices_;
  std::vector<std::vector<int>> peer_lists_;  // The first has all peers.
  std::thread thread_;
};

}  // namespace mpx::detail
