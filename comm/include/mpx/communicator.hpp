#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/counters.hpp"
#include "mpx/export.hpp"
#include "mpx/options.hpp"
#include "mpx/result.hpp"
#include "mpx/transport.hpp"

namespace mpx {

namespace detail {
class Engine;
struct EngineAccess;
}  // namespace detail

/// How the ranks' copies of some buffers differ. It is the same on all ranks.
struct Difference {
  std::vector<std::size_t> indices;  ///< The indices of the buffers that differ.
  /// The ranks whose copy differs from the most common one. A tie, as with two ranks, lists all
  /// ranks.
  std::vector<int> outlier_ranks;
  std::string message;  ///< A one-line description, with host names.
};

/// A group of ranks, and the collectives over it. It is a shared handle: copies are the same
/// communicator, which lives until the last is destroyed. Destruction is not collective. It waits
/// for asynchronous calls, for the device, and for at most 5 seconds for NCCL. One thread at a time
/// may call a communicator.
///
/// All ranks call each collective, in the same order. Where a call takes lists, input i goes with
/// output i, and the pairs may differ in length and dtype. No output may overlap another buffer of
/// the call, except for the in-place form that each call states, between types of one width.
///
/// A call's buffers are all in host memory or all in device memory. A call on device memory is
/// queued on its options' stream, after this communicator's earlier calls on any stream. It does
/// not wait for the device, allocates only on an ErrorFeedback's first use, and a CUDA graph can
/// capture it.
///
/// Asynchronous calls on host memory run in order on a background thread, and any other call
/// first waits for them. Their errors come from their Result or Status. If a failed call's Result
/// is dropped unread, the next synchronous call is invalid.
///
/// Every failure throws Error:
/// - `invalid_argument` or `mismatch`: some rank's arguments are wrong, or the ranks disagree.
///   Every rank throws, no output was written, and the communicator stays usable.
/// - `timeout`, `transport`, `device` or `system`: outputs are unspecified, nothing writes them any
///   more, and later calls throw `aborted` at once. A call that fails on the device frees its
///   stream, and the error comes from its Result or Status, or from the next call.
class MPX_EXPORT Communicator {
 public:
  /// Creates a communicator on a custom transport. Collective. For MPI see from_mpi(), and for TCP
  /// see TcpEndpoint.
  explicit Communicator(std::shared_ptr<Transport> transport, const CommOptions& options = {});

  Communicator(const Communicator&) = default;  // There is no move, so a handle is never empty.
  Communicator& operator=(const Communicator&) = default;

  /// Returns this process's rank, from 0 to size() - 1.
  [[nodiscard]] int rank() const;
  /// Returns the number of ranks.
  [[nodiscard]] int size() const;
  /// Returns the name of a rank's host. With CommOptions::ranks_per_host, the simulated hosts of
  /// one machine have a number after `#`.
  [[nodiscard]] const std::string& host(int rank) const;
  /// Returns the device from CommOptions, with its index resolved.
  [[nodiscard]] Device device() const;
  /// Returns the algorithm that was forced, if any. Otherwise it is `shm` if all ranks share
  /// memory, and `automatic` if not.
  [[nodiscard]] Algorithm algorithm() const;
  /// Returns the longest time that any one wait may take.
  [[nodiscard]] std::chrono::duration<double> timeout() const;
  /// Returns the time after which a wait is reported as a LongWait.
  [[nodiscard]] std::chrono::duration<double> warn_after() const;
  /// Returns the bytes of scratch and shared memory that this rank has allocated. They do not
  /// depend on the message size.
  [[nodiscard]] std::size_t scratch_bytes() const;
  /// Returns this rank's counts of calls, traffic and waiting time. They only grow, so subtract two
  /// readings to measure an interval. Any thread may call it, even during a collective, and it
  /// never blocks.
  [[nodiscard]] Counters counters() const;
  /// Waits for all asynchronous calls on host memory. Not collective. Their errors are reported by
  /// their Results, not here.
  void drain() const;

  /// Reduces all ranks' inputs and gives every rank the result. In place: `output.data ==
  /// input.data`.
  Result allreduce(const ConstBuffer& input, const Buffer& output,
                   const ReduceOptions& options = {}) const {
    return allreduce(std::span(&input, 1), std::span(&output, 1), options);
  }
  Result allreduce(ConstBufferList inputs, BufferList outputs,
                   const ReduceOptions& options = {}) const;
  Result allreduce(const Buffer& buffer, const ReduceOptions& options = {}) const {
    return allreduce(buffer, buffer, options);
  }
  Result allreduce(BufferList buffers, const ReduceOptions& options = {}) const {
    return allreduce(buffers, buffers, options);
  }

  /// Reduces all ranks' inputs and gives rank r slice r of the result. The found-inf flag covers
  /// all slices. In place: the output is this rank's slice of the input.
  Result reduce_scatter(const ConstBuffer& input, const Buffer& output,
                        const ReduceOptions& options = {}) const {
    return reduce_scatter(std::span(&input, 1), std::span(&output, 1), options);
  }
  Result reduce_scatter(ConstBufferList inputs, BufferList outputs,
                        const ReduceOptions& options = {}) const;

  /// Gathers rank r's input into slice r of every rank's output. With equal dtypes the bits are
  /// copied. Otherwise each value is multiplied by its multiplier and rounded once. In place: the
  /// input is this rank's slice of the output.
  Result allgather(const ConstBuffer& input, const Buffer& output,
                   const GatherOptions& options = {}) const {
    return allgather(std::span(&input, 1), std::span(&output, 1), options);
  }
  Result allgather(ConstBufferList inputs, BufferList outputs,
                   const GatherOptions& options = {}) const;

  /// Copies the root's input to every rank's output, converting as allgather() does. On other ranks
  /// the input only gives the count and the dtype, and its data may be null. In place: `output.data
  /// == input.data`.
  Result broadcast(const ConstBuffer& input, const Buffer& output, int root,
                   const BroadcastOptions& options = {}) const {
    return broadcast(std::span(&input, 1), std::span(&output, 1), root, options);
  }
  Result broadcast(ConstBufferList inputs, BufferList outputs, int root,
                   const BroadcastOptions& options = {}) const;
  Result broadcast(const Buffer& buffer, int root, const BroadcastOptions& options = {}) const {
    return broadcast(buffer, buffer, root, options);
  }
  Result broadcast(BufferList buffers, int root, const BroadcastOptions& options = {}) const {
    return broadcast(buffers, buffers, root, options);
  }

  /// Waits until every rank has called it. With a GPU, later work on the stream also waits until
  /// every rank's stream has reached the barrier.
  Result barrier(const BarrierOptions& options = {}) const;

  /// Checks that buffers hold the same bytes on all ranks, as replicas should. Collective. Returns
  /// nothing if they do, and otherwise which buffers and ranks differ.
  ///
  /// It reads each buffer once, and sends an 8-byte hash per rank unless they differ. Each buffer
  /// may be in host or device memory, but in the same kind on all ranks. With device memory it
  /// waits for the stream.
  [[nodiscard]] std::optional<Difference> compare(ConstBufferList buffers,
                                                  const CompareOptions& options = {}) const;
  [[nodiscard]] std::optional<Difference> compare(const ConstBuffer& buffer,
                                                  const CompareOptions& options = {}) const {
    return compare(std::span(&buffer, 1), options);
  }

  /// Makes the collective that the other ranks are calling fail on all ranks, with
  /// `invalid_argument` and this reason. Call it instead of that collective when a check of your
  /// own fails on some ranks, so that the others are not left waiting.
  [[noreturn]] void refuse(std::string_view reason) const;
  /// Fails the other ranks' collective as refuse() does, but with the code `system`. Call it when
  /// an allocation of your own fails.
  [[noreturn]] void refuse_for_memory(std::string_view reason) const;

  /// Sets the timeout of this rank's later waits. Not collective. It first waits for the
  /// asynchronous calls on host memory.
  void set_timeout(std::chrono::duration<double> timeout) const;
  /// Fails the communicator, so that the call in progress and all later calls throw `aborted`. The
  /// other ranks on this host fail too. Any thread may call it.
  void abort() const;

 private:
  friend struct detail::EngineAccess;
  explicit Communicator(std::shared_ptr<detail::Engine> engine);
  std::shared_ptr<detail::Engine> engine_;
};

}  // namespace mpx
