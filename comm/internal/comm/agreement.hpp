// The failure rules, for operations that are built on a communicator: if one rank has a fault, or
// the ranks disagree, all throw the same error, and the communicator stays usable.
#pragma once

#include <optional>
#include <vector>

#include "comm/fingerprint.hpp"
#include "comm/request.hpp"
#include "reduce/runtime/errors.hpp"

namespace mpx::detail {

using Fault = std::optional<Error>;

// What the handshake of a collective settles besides its arguments, at no further cost. Unless all
// is well on all ranks, the collective does not run.
struct Agreement {
  // Its name, in errors too. It is a literal, and empty for a rank that only refuses.
  std::string_view operation;
  Fault fault = {};
  Describe describe = {};  // It is not called on a rank with a fault.
  bool wider = false;      // Whether a wider group of ranks waits to hear how it went.
  // For callers that cache a plan: one bit for each thing that has changed on this rank. If any
  // rank sets a bit, all ranks get the union instead of an error, and can plan again.
  std::uint16_t* changes = nullptr;
};

// Thrown when the ranks are in different operations, so they will not all make the same next call.
struct OutOfStep : Error {
  explicit OutOfStep(const Error& error) : Error(error) {}
};

// Runs `action`, which is local, and returns what it threw.
template <class Action>
Fault attempt(const Action& action) try {
  action();
  return std::nullopt;
} catch (const Error& error) {
  return error;
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

// The same for an action that is collective over `comm`, starts with an agreement, and throws on
// all ranks or on none. It rethrows an error after which the ranks cannot communicate.
Fault attempt_together(const Communicator& comm, const std::function<void()>& action);

// Collective. A handshake with no data.
inline void agree(const Communicator& comm, const Agreement& agreement) {
  submit(comm, {.collective = Collective::allgather, .agreement = &agreement});
}

// Collective. Also returns every rank's record, in rank order. It must have no padding.
template <class Record>
std::vector<Record> agree(const Communicator& comm, const Agreement& agreement, const Record& own) {
  static_assert(std::is_trivially_copyable_v<Record>);
  std::vector<Record> all(comm.size());
  const ConstBuffer input{&own, sizeof own, DType::uint8};
  const Buffer output{all.data(), all.size() * sizeof own, DType::uint8};
  submit(comm, {.collective = Collective::allgather,
                .inputs = std::span(&input, 1),
                .outputs = std::span(&output, 1),
                .agreement = &agreement});
  return all;
}

// Collective. Every rank's text, in rank order. If a rank has no memory for them, or one is damaged
// in transit, all ranks throw, and the communicator stays usable.
std::vector<std::string> gather_texts(const Communicator& comm, std::string_view operation,
                                      std::string_view own);

bool has_failed(const Communicator& comm);

// Large allocations run under attempt(), so that the communicator survives them. If any other
// fails, the peers would wait in a collective that this rank will not make. So every public
// collective operation calls this from its handler for std::exception. If memory ran out, it
// abandons `comm`, and `wider` if that is set: their next call fails on all ranks at once, with the
// code `system`. It then rethrows, with an Error in place of std::bad_alloc.
[[noreturn]] void fail_collectively(std::string_view what, const Communicator& comm,
                                    const Communicator* wider = nullptr);

}  // namespace mpx::detail
