#pragma once

#include <cstdint>
#include <memory>

#include "mpx/error_feedback.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

// A hash that identifies the elements to which a list of residuals belongs.
class ResidualLayout {
 public:
  void add(std::uint64_t value);
  [[nodiscard]] std::uint64_t hash() const { return hash_; }

 private:
  std::uint64_t hash_ = 0;
};

// What an ErrorFeedback is a handle to. Its memory holds a header, the residuals, and the residuals
// before they last changed. The first two are what is saved.
class FeedbackState : public std::enable_shared_from_this<FeedbackState> {
 public:
  FeedbackState() = default;
  FeedbackState(std::size_t saved_bytes, const Device& device);

  // Makes it hold `count` residuals. Throws an Error if it has been used for others.
  void fit(std::size_t count, const ResidualLayout& layout, const Device& device);
  // A call has changed the residuals, or may have.
  void mark_used() { used_ = undoable_ = true; }

  [[nodiscard]] std::size_t count() const { return count_; }
  [[nodiscard]] float* now() const;
  [[nodiscard]] float* before() const;

  // Queues a copy of the previous residuals over the current ones, and does not flush. With
  // `if_flagged`, the copy happens only if that status has its flag set.
  void restore(std::size_t first, std::size_t count, Stream stream,
               const StatusData* if_flagged = nullptr) const;
  void undo(Stream stream) const;
  Buffer saved();

  double loss_scale = 1;
  bool has_optimizer = false;  // Which undoes a step by itself.

 private:
  void allocate(std::size_t count, const Device& device);
  void read_header();

  Device device_;
  std::size_t count_ = 0;
  std::shared_ptr<std::byte> memory_;
  std::uint64_t layout_ = 0;
  bool used_ = false;
  bool undoable_ = false;
  bool exposed_ = false;  // The caller may have written the memory since the header was read.
};

struct FeedbackAccess {
  static FeedbackState& state(const ErrorFeedback& feedback) { return *feedback.state_; }
};

}  // namespace mpx::detail
