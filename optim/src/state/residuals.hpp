#pragma once

#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "comm/feedback_state.hpp"
#include "state/optimizer.hpp"

namespace mpx::detail {

// The error feedback of an optimizer's gradients. Each part has its own place in it, so a step may
// reduce any parameters, in any buckets.
class PartResiduals {
 public:
  // Throws an Error if the feedback has served anything else.
  PartResiduals(const ErrorFeedback& feedback, const Optimizer& optimizer)
      : feedback_(feedback), device_(optimizer.device), starts_(1) {
    // A checkpoint matches parameters by name, and so takes them in another order.
    for (const Parameter& parameter : optimizer.parameters)
      layout_.add(XXH3_64bits(parameter.name.data(), parameter.name.size()));
    for (const Part& part : optimizer.shard.parts()) {
      const std::size_t count = keeps_residuals(optimizer.comm, part.owner) ? part.count : 0;
      starts_.push_back(starts_.back() + count);
      for (const std::size_t value : {part.parameter, part.first, count}) layout_.add(value);
    }
    check();
  }

  // The same, for a state that may have been loaded since.
  void check() const { state().fit(starts_.back(), layout_, device_); }
  [[nodiscard]] FeedbackState& state() const { return FeedbackAccess::state(feedback_); }
  [[nodiscard]] std::size_t start_of(std::size_t part) const { return starts_[part]; }

  // Records that the open step changed the residuals of this index of Shard::parts().
  void note_changed(std::size_t part) { changed_.push_back(part); }
  [[nodiscard]] bool changed() const { return !changed_.empty(); }
  // One of these closes the step.
  void keep() { changed_.clear(); }
  // With a `verdict`, only if that turns out to be flagged.
  void undo(Stream stream, const StatusData* verdict = nullptr) {
    std::ranges::sort(changed_);
    for (std::size_t i = 0; i < changed_.size();) {
      const std::size_t first = starts_[changed_[i]];
      std::size_t end = first;
      while (i < changed_.size() && starts_[changed_[i]] == end) end = starts_[changed_[i++] + 1];
      state().restore(first, end - first, stream, verdict);
    }
    changed_.clear();
    kernels_on(device_).flush();
  }

 private:
  ErrorFeedback feedback_;
  Device device_;
  ResidualLayout layout_;
  std::vector<std::size_t> starts_;  // By part, and one more. Another rank's has no residuals.
  std::vector<std::size_t> changed_;
};

}  // namespace mpx::detail
