// Devices, streams and events. Work is deferred until something waits for it, and then only what
// that depends on is run. So a missing dependency gives a wrong answer.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "sim/control.hpp"

namespace mpx::sim {

struct Queue;

// A point in a queue, which is reached once so many operations have finished.
struct Mark {
  std::shared_ptr<Queue> queue;
  std::uint64_t position = 0;

  [[nodiscard]] bool reached() const;
  // Runs what it needs, as far as that is possible now. Returns reached().
  [[nodiscard]] bool advance() const;
};

struct Queue : std::enable_shared_from_this<Queue> {
  explicit Queue(int on) : device(on) {}

  // `operation` returns whether it has finished. If not, it is tried again later.
  Mark add(std::function<bool()> operation);
  void wait_for(const Mark& mark);
  Mark end() { return {shared_from_this(), finished + operations.size()}; }

  int device;
  std::deque<std::function<bool()>> operations;
  std::uint64_t finished = 0;
  bool running = false;
  std::deque<std::uint64_t> kernels;  // The positions of those that no call has waited for.
};

struct Device {
  std::shared_ptr<CUstream_st> legacy_stream;
  std::vector<std::weak_ptr<Queue>> queues;
  Counts counts;
  bool skips_kernels = false;
  std::deque<Mark> groups;  // Those of NCCL that may not have finished.
  std::set<const void*> loaded_kernels;
  std::map<std::string, std::pair<int, int>, std::less<>>
      failures;  // The code, and how many to skip.
  int network_error = 0;
  int groups_before_gate = -1;
  std::weak_ptr<void> gate;
};

// One lock covers the machine, and kernels run under it.
struct Machine {
  std::mutex mutex;
  std::condition_variable changed;  // Work that was stuck may now go on.
  std::uint64_t operations_finished = 0;
  std::set<const void*> resident_kernels;  // Those whose occupancy was asked for.
  Hardware hardware;
  std::map<int, Device> devices;
};
Machine& machine();

// The scope of a call of CUDA or NCCL. It gives the thread a context on its current device, as most
// do.
class Entry {
 public:
  explicit Entry(std::string_view function = {});
  enum NoContext : std::uint8_t { no_context };
  explicit Entry(NoContext /*tag*/) : lock_(machine().mutex) {}

  // What fail_call() has asked this call to return, or 0.
  [[nodiscard]] int failure() const { return failure_; }
  void block_until(const Mark& mark);
  void block_until(const std::function<bool()>& holds);

 private:
  std::unique_lock<std::mutex> lock_;
  int failure_ = 0;
};

int& current_index();
bool& has_context();
Device& current();
std::shared_ptr<Queue> make_queue(int device);

struct Capture;

}  // namespace mpx::sim

struct CUstream_st {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<mpx::sim::Queue> queue;
  std::shared_ptr<mpx::sim::Capture> capture = {};  // While it is captured.
  std::size_t lane = 0;                             // Its place there.
};

namespace mpx::sim {

// The stream that a handle means on this device.
CUstream_st& stream_of(cudaStream_t handle);

// Calls `enqueue` with the stream's queue: now, or at each launch of the graph that captures it.
void submit(CUstream_st& stream, std::function<void(Queue&)> enqueue);

}  // namespace mpx::sim
