#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/export.hpp"

namespace mpx {

/// Moves bytes between the ranks of one communicator. Implement it to run mpx over a network
/// library of your own.
///
/// Both ends know the size of each message, which is never 0 and is under 2 GiB. Messages between
/// two ranks match in the order they were posted, and no rank sends to itself. Only memory that
/// mpx owns is passed. max_unsized_bytes() and accepts_user_buffers() relax those rules. One thread
/// calls at a time. Report a fault by throwing a std::exception.
///
/// A custom transport carries only host memory, and can ignore the streams, which are for NCCL.
class MPX_EXPORT Transport {
 public:
  struct Send {
    int peer;
    const void* data;
    std::size_t bytes;
  };
  struct Receive {
    int peer;
    void* data;
    std::size_t bytes;
  };
  /// Identifies a posted batch of transfers. The transport chooses the value.
  using Batch = std::uint64_t;
  using Deadline = std::chrono::steady_clock::time_point;

  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Returns this rank's host name, by default the machine's. Ranks with the same name try to share
  /// memory.
  [[nodiscard]] virtual std::string host() const;

  /// Starts transfers that must be able to advance together, and does not block. On a device they
  /// come after the work already on `stream`. Several batches may be open.
  virtual Batch post(std::span<const Send> sends, std::span<const Receive> receives,
                     Stream stream) = 0;

  /// Waits for a batch to finish, closes it, and returns an empty list. On a device it only makes
  /// later work on `stream` wait. If the deadline passes first, it returns the peers that it is
  /// still waiting for.
  virtual std::vector<int> wait(Batch batch, Stream stream, Deadline deadline) = 0;

  /// Abandons every open batch, without blocking. Only the destructor is called afterwards. Returns
  /// false if their memory may still be accessed; mpx then never frees it.
  virtual bool abort() noexcept = 0;

  /// Advances the program's other messages, for a library that makes progress only inside its
  /// calls. mpx calls it periodically during a long wait in shared memory.
  virtual void progress() {}

  /// Whether a background thread of mpx may call the transport while the program's threads run. If
  /// not, asynchronous calls finish before they return.
  [[nodiscard]] virtual bool works_in_background() const { return true; }

  /// Whether wait() can be called again on a batch after its deadline has passed. If so, mpx waits
  /// in short intervals, and between them checks for an interrupt or a dead rank on this host.
  [[nodiscard]] virtual bool resumes_waits() const { return false; }

  // Optional optimizations. They must return the same on all ranks.

  /// Returns the size of the largest receive that also matches a shorter message, as in MPI. Unless
  /// it is 0, every open batch must advance while any is waited for. With 512 bytes or more, mpx
  /// sends a call's first data together with the header that checks its arguments.
  [[nodiscard]] virtual std::size_t max_unsized_bytes() const { return 0; }

  /// Whether the transport never accesses memory after abort(). If so, mpx also passes it the
  /// caller's buffers, which saves a copy.
  [[nodiscard]] virtual bool accepts_user_buffers() const { return false; }
};

}  // namespace mpx
