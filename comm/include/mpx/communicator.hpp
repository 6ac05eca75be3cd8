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
  std::vector<std::size_t> indices;  ///< Of the buffers that differ.
  /// The ranks whose copy is not the most common one. After a tie, as between two ranks, it is all.
  std::vector<int> odd_ranks;
  std::string message;  ///< That in one line, with the hosts.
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
/// not wait for the device, allocates only for error feedback that is new, and a CUDA graph can
/// capture it.
///
/// Asynchronous calls on host memory run in order on a thread of the communicator's, and any other
/// call first waits for them. Their errors come from their Result or Status. One that was dropped
/// unseen makes the next call that is not asynchronous invalid.
///
/// Every failure throws Error:
/// - `invalid_argument` or `mismatch`: some rank's arguments are wrong, or the ranks disagree.
///   Every rank throws, no output was written, and the communicator stays usable.
/// - `timeout`, `transport`, `device` or `system`: outputs are unspecified, nothing writes them any
///   more, and later calls throw `aborted` at once. A call that fails on the device frees its
///   stream, and the error comes from its Result or Status, or from the next call.
class MPX_EXPORT Communicator {
 public:
  /// Collective. Builds a communicator on any transport; `mpx/mpi.hpp` has the one for MPI.
  explicit Communicator(std::shared_ptr<Transport> transport, const CommOptions& options = {});

  Communicator(const Communicator&) = default;  // There is no move, so a handle is never empty.
  Communicator& operator=(const Communicator&) = default;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// The name of a rank's host. One that poses as several has a number after `#`.
  [[nodiscard]] const std::string& host(int rank) const;
  /// The device of CommOptions, with its index.
  [[nodiscard]] Device device() const;
  /// The forced algorithm. Without one, `shm` if all ranks share memory, and otherwise `automatic`.
  [[nodiscard]] Algorithm algorithm() const;
  [[nodiscard]] std::chrono::duration<double> timeout() const;
  [[nodiscard]] std::chrono::duration<double> warn_after() const;
  /// The bytes of scratch and shared memory that this rank has set aside, for messages of any size.
  [[nodiscard]] std::size_t scratch_bytes() const;
  /// They only grow, so the difference of two readings is what happened between them. Any thread
  /// may call it, also during a call, and it never blocks.
  [[nodiscard]] Counters counters() const;
  /// Not collective. Waits for the asynchronous calls on host memory, and leaves their errors to
  /// their Results.
  void drain() const;

  /// Every rank gets the reduction of all ranks' inputs. In place: `output.data == input.data`.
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

  /// Rank r gets slice r of the reduction. The flag covers all slices. In place: the output is
  /// this rank's slice of the input.
  Result reduce_scatter(const ConstBuffer& input, const Buffer& output,
                        const ReduceOptions& options = {}) const {
    return reduce_scatter(std::span(&input, 1), std::span(&output, 1), options);
  }
  Result reduce_scatter(ConstBufferList inputs, BufferList outputs,
                        const ReduceOptions& options = {}) const;

  /// Slice r of every rank's output becomes rank r's input: its bits within one dtype, or else
  /// its values, times their multiplier, rounded once. In place: the input is this rank's slice of
  /// the output.
  Result allgather(const ConstBuffer& input, const Buffer& output,
                   const GatherOptions& options = {}) const {
    return allgather(std::span(&input, 1), std::span(&output, 1), options);
  }
  Result allgather(ConstBufferList inputs, BufferList outputs,
                   const GatherOptions& options = {}) const;

  /// Every rank's output becomes the root's input, as in allgather. On other ranks the input gives
  /// the count and the dtype, and its data may be null. In place: `output.data == input.data`.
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

  /// Returns once every rank has called it. With a device, later work on the stream also starts
  /// only once every rank's stream has come this far.
  Result barrier(const BarrierOptions& options = {}) const;

  /// Says whether these buffers have the same bytes on all ranks, as replicas should, and if not,
  /// which rank is the odd one. It reads them once, and sends 8 bytes a rank unless they differ.
  /// Each may be on the host or on a GPU, alike on all ranks, and it then waits for the stream.
  [[nodiscard]] std::optional<Difference> compare(ConstBufferList buffers,
                                                  const CompareOptions& options = {}) const;
  [[nodiscard]] std::optional<Difference> compare(const ConstBuffer& buffer,
                                                  const CompareOptions& options = {}) const {
    return compare(std::span(&buffer, 1), options);
  }

  /// Collective, in place of the call that the other ranks make: it becomes invalid on all of them,
  /// for this reason. It is for a check of the caller's own that fails on some ranks, which would
  /// otherwise leave the others waiting.
  [[noreturn]] void refuse(std::string_view reason) const;
  /// The same, for memory that the caller could not get. The code on all ranks is `system`.
  [[noreturn]] void refuse_for_memory(std::string_view reason) const;

  /// Not collective. The deadline of this rank's waits from now on.
  void set_timeout(std::chrono::duration<double> timeout) const;
  /// Any thread may call it. It fails the communicator: the call that is under way and all later
  /// ones throw `aborted`, on this host's other ranks too.
  void abort() const;

 private:
  friend struct detail::EngineAccess;
  explicit Communicator(std::shared_ptr<detail::Engine> engine);
  std::shared_ptr<detail::Engine> engine_;
};

}  // namespace mpx
