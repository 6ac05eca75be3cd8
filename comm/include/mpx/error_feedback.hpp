#pragma once

#include <cstddef>
#include <memory>

#include "mpx/buffer.hpp"
#include "mpx/device.hpp"
#include "mpx/export.hpp"

namespace mpx {

namespace detail {
class FeedbackState;
struct FeedbackAccess;
}  // namespace detail

/// What a lossy wire has rounded away, to be added in the next step, so that the errors of many
/// steps cancel. It serves one call that recurs, such as one bucket's allreduce, or one optimizer.
/// That call gives it its size and its memory the first time, and one of other sizes is then
/// refused. Two calls of equal sizes cannot be told apart, and must not share it.
///
/// The residuals are kept unscaled, so the call's `scale` may change from step to step. A call that
/// raises found_inf leaves them as they were. Copies share them. One thread at a time may use it.
class MPX_EXPORT ErrorFeedback {
 public:
  ErrorFeedback();
  /// With a state() of this many zero bytes, for a saved one to be read into. A GPU has its index.
  explicit ErrorFeedback(std::size_t state_bytes, const Device& device = {});
  ErrorFeedback(const ErrorFeedback&) = default;  // There is no move, so it is never empty.
  ErrorFeedback& operator=(const ErrorFeedback&) = default;

  /// For a step that is skipped although this call was not flagged: gives the residuals the values
  /// that they had before the latest call. On a device, `stream` must come after that call.
  /// An optimizer or a loss scaler sees to this and to the loss scale by itself.
  void undo(Stream stream = {});

  /// For calls that do not unscale: the loss scale that their outputs carry from now on.
  void set_loss_scale(double loss_scale);

  /// This rank's bytes, to be saved or overwritten between calls, as a NamedBuffer with `per_rank`.
  /// They serve the same call on the same ranks and layout of hosts. Until that call has run or its
  /// state has been read in, they may be none, and may move.
  [[nodiscard]] Buffer state() const;

 private:
  friend struct detail::FeedbackAccess;
  std::shared_ptr<detail::FeedbackState> state_;
};

}  // namespace mpx
