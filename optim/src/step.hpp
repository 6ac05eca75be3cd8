#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cohort.hpp"
#include "optimizer.hpp"
#include "residuals.hpp"
#include "scaler/norm.hpp"
#include "step_clock.hpp"

namespace mpx::detail {

// Takes an optimizer through the parts of a step, and holds what is known between them.
// `what` names the caller's call in errors, and `scaler` may be null.
class Stepper {
 public:
  explicit Stepper(Optimizer& optimizer);

  // These are collective. If one throws, the step is discarded.
  void reduce(std::string_view what, std::span<const std::size_t> indices, const LossScaler* scaler,
              Stream stream);
  GradientCheck finish(std::string_view what, LossScaler* scaler, Stream stream);
  bool apply(std::string_view what, LossScaler* scaler, Stream stream);
  // Straight after finish(), when nothing can have changed.
  bool apply_as_checked(Stream stream);

  void discard();

  // Collective.
  void take_feedback(const ErrorFeedback& feedback);

  [[nodiscard]] StepTimes times() const { return clock_.times(); }
  [[nodiscard]] std::size_t bytes() const;

 private:
  enum class Progress : std::uint8_t { waiting, absent, reduced };

  // Over the ranks, what they have of one parameter's gradient. It travels as the maximum of bytes.
  struct Presence {
    std::uint8_t highest = 0;  // The dtype's index plus one, or 0 if it is absent everywhere.
    std::uint8_t lowest = 0;   // The complement of that.
    std::uint8_t lacking = 0;  // Whether it is absent anywhere.
  };

  template <class Action>
  auto or_discard(const Action& action);
  void close();
  [[nodiscard]] bool feeds_back() const;
  void check_same_scale(const LossScaler* scaler) const;
  void check_reducible(std::span<const std::size_t> indices, const LossScaler* scaler,
                       Stream stream);
  void reduce_listed(std::string_view what, std::span<const std::size_t> indices,
                     const LossScaler* scaler, Stream stream);
  void share_presence(std::string_view what, std::span<const std::size_t> indices);
  void add_gradient(std::size_t parameter, const Presence& presence);
  void submit_gradients(std::span<const std::size_t> indices, const LossScaler* scaler,
                        Stream stream);
  [[nodiscard]] PartialNorm measured_norm(Stream stream) const;
  GradientCheck agree_on_gradients(const Cohort& cohort, const Fault& fault, LossScaler* scaler,
                                   Stream stream);

  void update_shard(Stream stream);

  Optimizer& optimizer_;
  std::vector<Progress> progress_;      // By parameter.
  std::optional<float> loss_scale_;     // Set while a step is open.
  std::optional<GradientCheck> check_;  // Set once it is finished.
  float clip_ = 1;
  Status counted_;                    // Of the parameters in the norm,
  Status replicas_;                   // and of the others.
  const Status* latest_ = &counted_;  // The one whose call was queued last.
  StepClock clock_;

  std::optional<PartResiduals> residuals_;
  std::vector<std::size_t> fed_;  // The parts of the current call, if it has feedback.

  std::vector<Presence> presence_;
  std::vector<std::size_t> rest_;
  std::shared_ptr<std::byte> zeros_;  // Stands in for a gradient that only other ranks have.
};

}  // namespace mpx::detail
