#pragma once

#include <span>
#include <vector>

#include "comm/agreement.hpp"
#include "state/optimizer.hpp"
#include "state/residuals.hpp"

namespace mpx::detail {

using Indices = std::span<const std::size_t>;

// Which gradients the ranks have, in which dtype, and from that the lists of a reduction. The plan
// stays valid until a gradient appears, disappears or changes dtype on some rank, so most steps
// exchange nothing for it. The parameters that it is given have been checked.
class StepPlan {
 public:
  explicit StepPlan(const Optimizer& optimizer)
      : optimizer_(optimizer), entries_(optimizer.parameters.size()) {}

  // Whether this rank's gradients have changed since the last renew() of these parameters.
  [[nodiscard]] bool is_stale(Indices parameters) const;
  // Collective. With a fault in `agreement`, the parameters are not looked at.
  void renew(Indices parameters, const Agreement& agreement);

  // Whether any rank has one.
  [[nodiscard]] bool has_gradient(std::size_t parameter) const {
    return entries_[parameter].all.highest != 0;
  }
  // Adds the gradients to `call`. `residuals` may be null.
  void list(Indices parameters, const PartResiduals* residuals, PartCall& call);

  [[nodiscard]] std::size_t bytes() const {
    return bytes_of(entries_) + (zeros_ ? kZeros * sizeof(float) : 0);
  }

 private:
  // What ranks have of one parameter's gradient. It travels as the maximum of bytes.
  struct Presence {
    std::uint8_t highest = 0;  // The dtype's index plus one, or 0 if it is absent everywhere.
    std::uint8_t lowest = 0;   // The complement of that.
    std::uint8_t lacking = 0;  // Whether it is absent anywhere.

    bool operator==(const Presence&) const = default;
  };
  struct Entry {
    Presence own;  // All zeros until the first renew().
    Presence all;
  };
  static constexpr std::size_t kZeros = std::size_t{1} << 18;

  [[nodiscard]] Presence own_presence(std::size_t parameter) const;
  void add_gradient(std::size_t parameter, const PartResiduals* residuals, PartCall& call);

  const Optimizer& optimizer_;
  std::vector<Entry> entries_;        // By parameter.
  std::shared_ptr<std::byte> zeros_;  // Stands in for a gradient that only other ranks have.
};

}  // namespace mpx::detail
