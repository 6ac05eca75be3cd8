// What the layers above may ask of a communicator, beyond its public calls.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string_view>

#include "mpx/communicator.hpp"
#include "reduce/runtime/pending.hpp"

namespace mpx::detail {

class FeedbackState;
struct Agreement;

enum class Collective : std::uint8_t { barrier, allreduce, reduce_scatter, allgather, broadcast };
inline constexpr std::size_t kMostCollectives = std::numeric_limits<std::uint8_t>::max() + 1;

std::string_view to_string(Collective collective);

// Whether values change on it. Nothing else compares a wire with `exact`.
constexpr bool is_lossy(Wire wire) { return wire != Wire::exact; }

// Of a buffer that is all one rank's slice, as the parts of a sharded optimizer are.
struct Ownership {
  int owner = 0;
  bool in_norm = false;            // The owner adds the squares of its sums to the status.
  std::size_t first_residual = 0;  // In the feedback, on the ranks that keep its residuals.
};

// What a reduction takes from its scale, where only a device knows that.
struct ScaleFactors {
  float of_sums = 1;                           // With the divisor of a mean.
  std::array<float, 2> of_residuals = {1, 1};  // As they are read, and as they are written.
};

// A collective's arguments as the caller gave them. Nothing has been checked.
struct Request {
  Collective collective = Collective::barrier;
  ConstBufferList inputs = BufferList();
  BufferList outputs = {};
  Op op = Op::sum;
  DType accum = DType::fp32;
  double scale = 1;
  Wire wire = Wire::exact;
  int root = 0;
  bool check_inf = false;
  bool streaming = false;  // A hint: the sums will have left the cache before they are read.
  std::span<const std::size_t> counts = {};
  // Instead of counts, one for each buffer. The caller has then checked that the buffers are on the
  // communicator's device, and has fitted the feedback, which a flag does not undo.
  std::span<const Ownership> ownership = {};
  const ScaleFactors* scale_at = nullptr;  // With owners on a device, in place of `scale`.
  Stream stream = {};
  Status* status = nullptr;
  FeedbackState* feedback = nullptr;
  const Agreement* agreement = nullptr;  // What else the call's handshake settles.

  // Whether its plan follows from its options and its buffers' counts and types alone.
  [[nodiscard]] bool is_plain() const {
    return !is_lossy(wire) && counts.empty() && ownership.empty() && feedback == nullptr &&
           agreement == nullptr;
  }
};

// Whether both are handles to the same communicator.
bool same_communicator(const Communicator& a, const Communicator& b);

// Whether this rank keeps the residuals of what its host sends to `owner`.
bool keeps_residuals(const Communicator& comm, int owner);

// Collective. For what the public options do not offer.
Result submit(const Communicator& comm, const Request& request);

// Runs `task` in the background, in order with the communicator's other calls. The task makes
// collective calls on its argument, and returns found_inf. It must not own a handle to the
// communicator: if that were the last one, the destructor would wait for the task that runs it.
std::shared_ptr<Pending> defer(const Communicator& comm,
                               std::function<bool(const Communicator&)> task);
// Fails the communicator, so that its tasks end soon, and waits for that.
void cancel(const Communicator& comm);

std::vector<ConstBuffer> copy_of(ConstBufferList buffers);

}  // namespace mpx::detail
