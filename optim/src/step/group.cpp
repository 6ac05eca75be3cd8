#include "step/group.hpp"

#include <map>
#include <string>

#include "reduce/arguments.hpp"
#include "scaler/scaler_core.hpp"

namespace mpx::detail {
namespace {

constexpr std::size_t kId = Share().size() - 2;
constexpr std::size_t kRanks = Share().size() - 1;

}  // namespace

const Communicator* comm_of(const LossScaler* scaler) {
  return scaler != nullptr ? &ScalerAccess::core(*scaler).comm : nullptr;
}

StepGroup::StepGroup(std::string_view what, const Optimizer& optimizer, const LossScaler* scaler)
    : what_(what),
      optimizer_(optimizer),
      comm_(scaler != nullptr ? *comm_of(scaler) : optimizer.comm),
      wider_(!same_communicator(comm_, optimizer.comm)) {}

Fault StepGroup::in_group(const std::function<void()>& action) const {
  if (!wider_) {
    action();
    return std::nullopt;
  }
  // A rank that is in another call would not come to the next agree(), so that fault is thrown
  // here.
  detail::agree(optimizer_.comm, what_, {});
  return attempt_together(optimizer_.comm, action);
}

std::vector<Share> StepGroup::agree(const Fault& fault, const Describe& describe,
                                    Share share) const {
  share[kId] = optimizer_.id;
  share[kRanks] = optimizer_.comm.size();
  std::vector<Share> shares = detail::agree(comm_, what_, fault, describe, share);
  if (!wider_) return shares;
  std::map<double, int> present;
  for (const Share& other : shares) ++present[other[kId]];
  for (const Share& other : shares) {
    if (present[other[kId]] == other[kRanks]) continue;
    reject(std::string(what_) + ": the scaler's communicator has " +
           std::to_string(present[other[kId]]) + " of an optimizer's " +
           number_text(other[kRanks]) + " ranks, but must have them all");
  }
  return shares;
}

}  // namespace mpx::detail
