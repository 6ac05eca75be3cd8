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
/// mpx owns is passed. The last two functions relax those rules. One thread calls at a time. Report
/// a fault by throwing a std::exception.
///
/// A transport of your own carries host memory alone, and can ignore the streams, which are for
/// NCCL.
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
  /// Names an open batch. Its value is the transport's choice.
  using Batch = std::uint64_t;
  using Deadline = std::chrono::steady_clock::time_point;

  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Ranks whose hosts have one name try to share memory. The default is the machine's host name.
  [[nodiscard]] virtual std::string host() const;

  /// Starts transfers that must be able to advance together, and does not block. On a device they
  /// come after the work already on `stream`. Several batches may be open.
  virtual Batch post(std::span<const Send> sends, std::span<const Receive> receives,
                     Stream stream) = 0;

  /// Waits for a batch, closes it, and returns nothing. On a device it only makes later work on
  /// `stream` wait. Should the deadline pass first, it returns the peers that it still waits for.
  virtual std::vector<int> wait(Batch batch, Stream stream, Deadline deadline) = 0;

  /// Gives up on every open batch, without blocking. Only the destructor is called afterwards.
  /// Returns false if their memory may still be touched; mpx then never frees it.
  virtual bool abort() noexcept = 0;

  /// Called now and then during a long wait in shared memory, for a library that moves the
  /// program's other messages only while it is being called.
  virtual void progress() {}

  /// Whether a thread of mpx's may call it while the program's threads go on. If not, asynchronous
  /// calls finish before they return.
  [[nodiscard]] virtual bool works_in_background() const { return true; }

  /// Whether a batch whose wait() passed its deadline can be waited for again. If so, mpx waits in
  /// short turns, and between them notices an interrupt or a dead rank on this host.
  [[nodiscard]] virtual bool resumes_waits() const { return false; }

  // These make calls faster. All ranks must answer them alike.

  /// A receive of up to this many bytes also matches a shorter message, as in MPI. Unless it is 0,
  /// every open batch must advance while any is waited for. From 512 on, mpx sends a call's first
  /// data with the header that checks its arguments.
  [[nodiscard]] virtual std::size_t longest_unsized() const { return 0; }

  /// Whether it never touches memory after abort(). If so, it is also given the caller's buffers,
  /// which saves copying them.
  [[nodiscard]] virtual bool takes_any_memory() const { return false; }
};

}  // namespace mpx
