#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "mpx/communicator.hpp"

namespace mpx::detail {

class FeedbackState;

enum class Collective : std::uint8_t { barrier, allreduce, reduce_scatter, allgather, broadcast };

std::string_view to_string(Collective collective);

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
  std::span<const std::size_t> counts = {};
  // Instead of counts: for each buffer, the one rank whose slice is all of it. Its size does not
  // grow with the ranks.
  std::span<const int> owners = {};
  // For reduce_scatter: add the squares of this rank's outputs to the status.
  bool sum_squares = false;
  // For reduce_scatter, a hint: the outputs will have left the cache before they are read.
  bool streaming = false;
  // The caller has checked that device buffers are on the communicator's device.
  bool placed = false;
  // The refusal is for a lack of memory.
  bool lacks_memory = false;
  Stream stream = {};
  Status* status = nullptr;
  FeedbackState* feedback = nullptr;
  // With owners: the feedback has been fitted, and each buffer's residuals start here in it, on the
  // ranks that keep them. A flag then does not undo the call.
  std::span<const std::size_t> first_residuals = {};
  // If it is not empty, the call is invalid for this reason.
  std::string_view refusal = {};
};

// Whether both are handles to one.
bool same_communicator(const Communicator& a, const Communicator& b);

// Whether this rank keeps the residuals of what its host sends to `owner`.
bool keeps_residuals(const Communicator& comm, int owner);

// Collective. For what the public options do not offer.
Result submit(const Communicator& comm, const Request& request);

}  // namespace mpx::detail
