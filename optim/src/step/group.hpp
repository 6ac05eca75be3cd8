#pragma once

#include <map>
#include <vector>

#include "reduce/arguments.hpp"
#include "scaler/scaler_core.hpp"
#include "state/optimizer.hpp"

namespace mpx::detail {

// Null if there is no scaler.
inline const Communicator* comm_of(const LossScaler* scaler) {
  return scaler != nullptr ? &ScalerAccess::core(*scaler).comm : nullptr;
}

// The start of every record that a StepGroup exchanges.
struct Membership {
  std::uint64_t optimizer = 0;
  std::int64_t ranks = 0;  // Of that optimizer.
};

// The ranks that decide one call together: the scaler's if there is a scaler, and otherwise the
// optimizer's. When the scaler has a communicator of its own, that may span several optimizers.
class StepGroup {
 public:
  StepGroup(std::string_view what, const Optimizer& optimizer, const LossScaler* scaler)
      : what_(what),
        optimizer_(optimizer),
        comm_(scaler != nullptr ? *comm_of(scaler) : optimizer.comm),
        wider_(!same_communicator(comm_, optimizer.comm)) {}

  [[nodiscard]] std::string_view what() const { return what_; }
  [[nodiscard]] const Communicator& comm() const { return comm_; }
  [[nodiscard]] bool is_wider() const { return wider_; }

  // Runs `action` as attempt_together() does over the optimizer's ranks. Its first agreement must
  // carry is_wider(). If the group spans other optimizers, a fault is returned so that agree() can
  // pass it on to them. Otherwise it is thrown.
  Fault in_optimizer(const std::function<void()>& action) const {
    if (wider_) return attempt_together(optimizer_.comm, action);
    action();
    return std::nullopt;
  }

  // Collective over the group.
  template <std::derived_from<Membership> Record = Membership>
  std::vector<Record> agree(const Fault& fault, const Describe& describe = {},
                            Record own = {}) const {
    static_cast<Membership&>(own) = {optimizer_.id, optimizer_.comm.size()};
    std::vector<Record> all = detail::agree(comm_, {what_, fault, describe}, own);
    if (wider_) check_whole({all.begin(), all.end()});
    return all;
  }

 private:
  void check_whole(const std::vector<Membership>& members) const {
    std::map<std::uint64_t, int> present;
    for (const Membership& member : members) ++present[member.optimizer];
    for (const auto& [optimizer, ranks] : members) {
      if (present[optimizer] == ranks) continue;
      reject(std::string(what_) + ": the scaler's communicator has " +
             std::to_string(present[optimizer]) + " of an optimizer's " + std::to_string(ranks) +
             " ranks, but must have them all");
    }
  }

  std::string_view what_;
  const Optimizer& optimizer_;
  const Communicator& comm_;
  bool wider_;
};

}  // namespace mpx::detail
