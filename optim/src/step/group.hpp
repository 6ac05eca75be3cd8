#pragma once

#include <string_view>
#include <vector>

#include "comm/agreement.hpp"
#include "state/optimizer.hpp"

namespace mpx::detail {

// Null if there is no scaler.
const Communicator* comm_of(const LossScaler* scaler);

// The ranks that decide one call together: the scaler's if there is a scaler, and otherwise the
// optimizer's. A wider scaler's ranks form groups, each with an optimizer of its own.
class StepGroup {
 public:
  StepGroup(std::string_view what, const Optimizer& optimizer, const LossScaler* scaler);

  [[nodiscard]] const Communicator& comm() const { return comm_; }

  // Runs `action`, which is collective over the optimizer's ranks and throws on all of them or on
  // none. If other groups must hear of its fault, that is returned for the next agree().
  Fault in_group(const std::function<void()>& action) const;

  // Collective over the step group. The last two numbers of a share are not the caller's.
  std::vector<Share> agree(const Fault& fault, const Describe& describe = {},
                           Share share = {}) const;

 private:
  std::string_view what_;
  const Optimizer& optimizer_;
  const Communicator& comm_;
  bool wider_;
};

}  // namespace mpx::detail
