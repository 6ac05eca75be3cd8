#pragma once

#include <span>
#include <vector>

#include "comm/feedback_state.hpp"
#include "mpx/communicator.hpp"
#include "state/shard.hpp"

namespace mpx::detail {

// The error feedback of an optimizer's gradients. Each part has its own place in it, so a step may
// reduce any parameters, in any buckets.
class PartResiduals {
 public:
  // Throws an Error if the feedback has served anything else.
  PartResiduals(const ErrorFeedback& feedback, const Communicator& comm,
                std::span<const Parameter> parameters, const Shard& shard, const Device& device);

  // The same, for a state that may have been loaded since.
  void check() const { state().fit(starts_.back(), shape_, device_); }
  [[nodiscard]] FeedbackState& state() const { return FeedbackAccess::state(feedback_); }
  [[nodiscard]] std::size_t start_of(std::size_t part) const { return starts_[part]; }

  // The open step has changed those of this part, whose index is the shard's.
  void note_changed(std::size_t part) { changed_.push_back(part); }
  [[nodiscard]] bool changed() const { return !changed_.empty(); }
  // One of these closes the step.
  void keep() { changed_.clear(); }
  void undo(Stream stream);

 private:
  ErrorFeedback feedback_;
  Device device_;
  ResidualLayout shape_;
  std::vector<std::size_t> starts_;  // By part, and one more. Another rank's has no residuals.
  std::vector<std::size_t> changed_;
};

}  // namespace mpx::detail
