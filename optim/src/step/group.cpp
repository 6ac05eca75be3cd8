#include "step/group.hpp"

#include <map>
#include <string>

#include "reduce/arguments.hpp"
#include "scaler/scaler_core.hpp"

namespace mpx::detail {

const Communicator* comm_of(const LossScaler* scaler) {
  return scaler != nullptr ? &ScalerAccess::core(*scaler).comm : nullptr;
}

StepGroup::StepGroup(std::string_view what, const Optimizer& optimizer, const LossScaler* scaler)
    : what_(what),
      optimizer_(optimizer),
      comm_(scaler != nullptr ? *comm_of(scaler) : optimizer.comm),
      wider_(!same_communicator(comm_, optimizer.comm)) {}

Fault StepGroup::in_optimizer(const std::function<void()>& action) const {
  if (wider_) return attempt_together(optimizer_.comm, action);
  action();
  return std::nullopt;
}

void StepGroup::check_whole(const std::vector<Membership>& members) const {
  std::map<std::uint64_t, int> present;
  for (const Membership& member : members) ++present[member.optimizer];
  for (const auto& [optimizer, ranks] : members) {
    if (present[optimizer] == ranks) continue;
    reject(std::string(what_) + ": the scaler's communicator has " +
           std::to_string(present[optimizer]) + " of an optimizer's " + std::to_string(ranks) +
           " ranks, but must have them all");
  }
}

}  // namespace mpx::detail
