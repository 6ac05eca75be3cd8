// What the C API's handles point to.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "boundary.hpp"
#include "mpx/adamw.hpp"
#include "mpx/checkpoint.hpp"
#include "mpx/mpx.h"

// NOLINTBEGIN(readability-identifier-naming): the C headers name these.

struct mpx_comm {
  // Its address tells whether a scaler and an optimizer have the same one.
  std::shared_ptr<const mpx::Communicator> comm;
};

struct mpx_result {
  mpx::Result call;
  std::optional<mpx::GradientTransfer> transfer = {};
  std::optional<mpx::QueuedStep> step = {};
};

struct mpx_status {
  mpx::Status status;
};

struct mpx_feedback {
  mpx::ErrorFeedback feedback;
};

struct mpx_scaler {
  std::shared_ptr<const mpx::Communicator> comm;
  mpx::LossScaler scaler;
  std::string saved_state = {};
};

struct mpx_adamw {
  std::shared_ptr<const mpx::Communicator> comm;
  mpx::ShardedAdamW adamw;
};

struct mpx_manifest {
  mpx::CheckpointInfo info;
};

// NOLINTEND(readability-identifier-naming)

namespace mpx::capi {

// A handle that the caller may not want. It is allocated before the work starts, so that a call
// which has succeeded on the other ranks cannot fail here for lack of memory.
template <class Handle>
class Wanted {
 public:
  explicit Wanted(Handle** place) : place_(place) {
    if (place != nullptr) *place = nullptr;
  }

  void allocate() {
    if (place_ != nullptr) handle_ = std::make_unique<Handle>();
  }

  void give(Handle value) {
    if (!handle_) return;
    *handle_ = std::move(value);
    *place_ = handle_.release();
  }

 private:
  Handle** place_;
  std::unique_ptr<Handle> handle_;
};

inline const Communicator& comm_of(mpx_comm_t comm) { return *required(comm, "comm").comm; }

inline Status* status_of(mpx_status_t status) {
  return status != nullptr ? &status->status : nullptr;
}

inline ErrorFeedback* feedback_of(mpx_feedback_t feedback) {
  return feedback != nullptr ? &feedback->feedback : nullptr;
}

// For an optimizer's call that is collective over its scaler's ranks. If the scaler has another
// communicator, the call's first collective involves only the optimizer's ranks, so an empty
// allreduce tells the others of a refusal.
template <class Read>
void read_or_refuse(const mpx_adamw& adamw, const mpx_scaler* scaler, const Read& read) {
  if (scaler == nullptr || scaler->comm == adamw.comm) return read_or_refuse(*adamw.comm, read);
  read_or_refuse(*scaler->comm, read);
  scaler->comm->allreduce(Buffer());
}

}  // namespace mpx::capi
