// Work that goes on in the background, in order with a communicator's other calls.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "mpx/communicator.hpp"
#include "reduce/runtime/pending.hpp"

namespace mpx::detail {

// It makes collective calls on its argument, and returns a flag. It must not hold a handle to the
// communicator, whose last would then wait for the task that destroys it.
using Deferred = std::function<bool(const Communicator&)>;

std::shared_ptr<Pending> defer(const Communicator& comm, Deferred task);

// Returns once all that was deferred has finished, and reports none of its errors. If it is
// interrupted, it cancels and throws.
void drain(const Communicator& comm);

// Fails the communicator, so that what was deferred ends soon, and waits for that.
void cancel(const Communicator& comm);

std::vector<ConstBuffer> copy_of(ConstBufferList buffers);

}  // namespace mpx::detail
