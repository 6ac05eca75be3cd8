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

/// The rounding errors of a lossy wire, which are added back in the next step so that they cancel
/// over time.
///
/// Use one for each recurring call, such as one bucket's allreduce, or for each optimizer. The
/// first call sets its size and its kind of memory, and a call with other sizes is then refused.
/// Two different calls with equal sizes must not share one, and mpx cannot detect that mistake.
///
/// The residuals are kept unscaled, so the call's `scale` may change from step to step. A call that
/// raises found_inf leaves them unchanged. Copies of the object share them. One thread at a time
/// may use it.
class MPX_EXPORT ErrorFeedback {
 public:
  ErrorFeedback();
  /// Creates one whose state() is `state_bytes` zero bytes, to load a saved state into. A GPU
  /// `device` must have an index.
  explicit ErrorFeedback(std::size_t state_bytes, const Device& device = {});
  ErrorFeedback(const ErrorFeedback&) = default;  // There is no move, so it is never empty.
  ErrorFeedback& operator=(const ErrorFeedback&) = default;

  /// Restores the residuals to their values before the latest call. Use it when a step is skipped
  /// although this call found no inf or NaN. On a device, `stream` must be ordered after that call.
  /// An optimizer or a loss scaler calls this and set_loss_scale() for you.
  void undo(Stream stream = {});

  /// Sets the loss scale that the outputs of later calls carry, for calls that do not unscale.
  void set_loss_scale(double loss_scale);

  /// Returns a view of this rank's state, to save or overwrite between calls. Checkpoint it as a
  /// NamedBuffer with `per_rank`. A saved state is valid only for the same call, ranks and
  /// placement on hosts. Until that call has run or a state has been loaded, the view may be empty
  /// and its address may change.
  [[nodiscard]] Buffer state() const;

 private:
  friend struct detail::FeedbackAccess;
  std::shared_ptr<detail::FeedbackState> state_;
};

}  // namespace mpx
