// What the library needs from a GPU beyond Kernels. Only the files in `cuda` folders know CUDA.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>

#include "reduce/kernels.hpp"

namespace mpx::detail {

// Stretches of work, on any streams and in any graphs, that run one after another.
class Sequence {
 public:
  virtual ~Sequence() = default;

  // A stretch lies between these two. Flush the kernels before the second.
  virtual void enter(Stream stream) = 0;
  virtual void leave(Stream stream) = 0;

  // Of all stretches so far.
  [[nodiscard]] virtual bool done() const = 0;
  virtual void wait() const = 0;
};

// A reading of the device's clock.
class Timestamp {
 public:
  virtual ~Timestamp() = default;

  virtual void take(Stream stream) = 0;
  // Waits for the device.
  [[nodiscard]] virtual std::chrono::duration<double> since(const Timestamp& earlier) const = 0;
};

// Host memory through which a device and a thread that watches it talk, with no call to CUDA. The
// host reads and writes each word atomically.
struct Heartbeat {
  std::uint64_t progress = 0;  // Changes with each tick.
  std::uint64_t tag = 0;       // That of the last tick.
  std::uint64_t failed = 0;    // What the guard said at the last tick.
  std::uint64_t give_up = 0;   // The host sets it to abort the device's work.
  // One for each thread of a kernel that may wait for a peer. Nonzero after a long wait.
  std::array<std::uint64_t, 1024> stalls = {};
  Heartbeat* on_device = nullptr;  // Where kernels find it.
};

struct Tick {
  Heartbeat* heartbeat = nullptr;
  std::uint32_t number = 0;  // Tells it from the other ticks under one epoch.
  std::uint64_t tag = 0;
  bool listen = false;      // Mark the guard as failed if the host has given up.
  bool next_epoch = false;  // Advance the guard's epoch.
};

// The kernels of one GPU. One thread at a time may call an object. A CUDA error is thrown as an
// Error with the code `device`, or `system` if memory has run out.
class DeviceKernels : public Kernels {
 public:
  [[nodiscard]] virtual int device() const = 0;

  // Zeroes the flag and the sum of squares, and keeps the failure and the epoch.
  virtual void clear(StatusData* status, Stream stream) = 0;

  // Loads every kernel and sets all scratch aside, so that no later call waits or allocates.
  virtual void prepare() = 0;

  // Once `guard` has failed, reductions and conversions write nothing.
  virtual void set_guard(StatusData* guard) = 0;
  virtual std::shared_ptr<Heartbeat> allocate_heartbeat() = 0;
  virtual void tick(const Tick& tick, Stream stream) = 0;

  virtual void zero(void* to, std::size_t bytes, Stream stream) = 0;
  // Adds the flag, the sum of squares and the failure.
  virtual void add(StatusData* into, const StatusData* from, Stream stream) = 0;

  // Throws an Error if the stream belongs to another device.
  virtual void check_stream(Stream stream) = 0;
  [[nodiscard]] virtual bool capturing(Stream stream) const = 0;
  virtual std::unique_ptr<Sequence> make_sequence() = 0;
  virtual std::unique_ptr<Timestamp> make_timestamp() = 0;
};

// Throws an Error that names the cause unless there is such a device.
std::unique_ptr<DeviceKernels> make_device_kernels(int device);

// Calls what set_device_oom_handler() was given. Returns whether there is one.
bool release_device_memory();

// Makes it this thread's current device.
void select_device(int device);

// The device that holds the memory at `data`, or `otherwise` if any may use it. Throws an Error if
// it is not device memory. `role` names it in the message.
int device_holding(const void* data, std::string_view role, Stream stream, int otherwise);
int current_device();
// Whether this thread has used a device, or chosen one. Asking makes no context.
bool thread_has_context();

}  // namespace mpx::detail
