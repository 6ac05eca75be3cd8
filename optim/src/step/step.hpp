#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "scaler/norm.hpp"
#include "state/optimizer.hpp"
#include "state/residuals.hpp"
#include "step/clock.hpp"
#include "step/group.hpp"

namespace mpx::detail {

inline float scale_of(const LossScaler* scaler) { return scaler != nullptr ? scaler->scale() : 1; }

// Takes an optimizer through the parts of a step, and holds what is known between them.
// `what` names the caller's call in errors, and `scaler` may be null.
class Step {
 public:
  explicit Step(Optimizer& optimizer);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  // These are collective. If one throws, the step is discarded.
  void reduce(std::string_view what, std::span<const std::size_t> indices, const LossScaler* scaler,
              Stream stream);
  Result reduce_async(std::span<const std::size_t> indices, const LossScaler* scaler,
                      Stream stream);
  GradientCheck finish(std::string_view what, LossScaler* scaler, Stream stream);
  bool apply(LossScaler* scaler, Stream stream);
  // Straight after finish(), when nothing can have changed.
  bool apply_as_checked(std::string_view what, const LossScaler* scaler, Stream stream);

  void discard();
  // Returns once the background no longer reads this parameter.
  void wait_for(std::size_t parameter);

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

  // All that a reduction needs of the scaler, which the caller may go on using meanwhile.
  struct Scaling {
    float scale = 1;
    Fault fault = {};
  };

  // Waits for the background, and runs a part of the step. If that throws, the step is discarded,
  // or a second try would take some gradients from the first.
  template <class Action>
  void run_part(std::string_view what, const LossScaler* scaler, const Action& action) {
    try {
      wait();
      action();
    } catch (const std::exception&) {
      discard();
      fail_collectively(what, optimizer_.comm, comm_of(scaler));
    }
  }
  void wait();
  void close();
  void close_unapplied();
  [[nodiscard]] bool feeds_back() const;
  void check_same_scale(float scale) const;
  [[nodiscard]] Scaling scaling_of(std::span<const std::size_t> indices,
                                   const LossScaler* scaler) const;
  void check_reducible(std::span<const std::size_t> indices, float scale, Stream stream);
  void reduce_listed(std::string_view what, std::span<const std::size_t> indices,
                     const Scaling& scaling, Stream stream);
  void share_presence(std::string_view what, std::span<const std::size_t> indices);
  void add_gradient(std::size_t parameter, const Presence& presence);
  void submit_gradients(std::span<const std::size_t> indices, float scale, Stream stream);
  [[nodiscard]] PartialNorm measured_norm(Stream stream) const;
  GradientCheck agree_on_gradients(const StepGroup& group, const Fault& fault, LossScaler* scaler,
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

  std::vector<bool> in_background_;      // By parameter. Only the caller's thread touches it.
  std::shared_ptr<Pending> background_;  // The latest reduction there.
  Fault failure_;  // Of a reduction in the background. The gradients before it are gone.

  std::optional<PartResiduals> residuals_;
  std::vector<std::size_t> fed_;  // The parts of the current call, if it has feedback.

  std::vector<Presence> presence_;
  std::vector<std::size_t> rest_;
  static constexpr std::size_t kZeros = std::size_t{1} << 18;
  std::shared_ptr<std::byte> zeros_;  // Stands in for a gradient that only other ranks have.
};

}  // namespace mpx::detail
