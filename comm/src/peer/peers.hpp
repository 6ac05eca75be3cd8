#pragma once

#include <chrono>
#include <string>

#include "comm/tuning.hpp"
#include "device/watchdog.hpp"
#include "peer/plan.hpp"
#include "peer/regions.hpp"

namespace mpx::detail {

// The ranks of one host, whose kernels write to each other's GPUs.
class Peers {
 public:
  struct Needs {
    bool collectives;           // Or else only barriers.
    std::size_t channel_bytes;  // For a PeerChannel.
    // Kernels that wait for each other on one GPU hang if they share a stream, and crawl if they
    // are of different processes.
    bool may_share_a_gpu;
  };

  Peers(DeviceKernels& kernels, Watchdog& watchdog, const Tuning& tuning)
      : kernels_(kernels), watchdog_(watchdog), tuning_(tuning), regions_(kernels) {}

  // Collective over all ranks. It ends with a self-test. If any rank fails, all return the reason,
  // and otherwise an empty string.
  [[nodiscard]] std::string connect(Control& control, const Needs& needs);
  // The status that stops the kernels once it has failed. It comes before the first call.
  void set_guard(StatusData* guard) { launch_.guard = guard; }

  [[nodiscard]] int index() const { return static_cast<int>(launch_.rank); }
  [[nodiscard]] int size() const { return static_cast<int>(launch_.shape.ranks); }
  [[nodiscard]] std::size_t region_bytes() const { return regions_.bytes(); }
  [[nodiscard]] std::byte* channel_of(int member) const {
    return regions_.of(member) + channel_offset_;
  }

  // A whole call among all of the communicator's ranks. Returns the bytes that this one sends.
  std::size_t run(const Call& call, const Report& report);
  // What follows it on the stream sees all that the peers queued before theirs.
  void barrier(Stream stream);

 private:
  // In self_test.cpp. Throws an Error unless each collective gives the host's bits in time.
  void test(std::chrono::nanoseconds limit);
  void start(Stream stream);

  DeviceKernels& kernels_;
  Watchdog& watchdog_;
  const Tuning& tuning_;
  Regions regions_;
  std::size_t channel_offset_ = 0;
  std::size_t one_shot_bytes_ = tuning_.peer_one_shot_bytes;
  PeerLaunch launch_;
  // Allocating and freeing may wait for a GPU, on which another rank's kernel may wait for this
  // one's. So the self-test does neither.
  static constexpr std::size_t kTestBytes = std::size_t{128} << 10;
  std::shared_ptr<std::byte> test_memory_;
  std::shared_ptr<Heartbeat> test_heartbeat_;
};

}  // namespace mpx::detail
