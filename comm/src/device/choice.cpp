#include "device/choice.hpp"

#include <set>

#include "comm/agreement.hpp"
#include "engine/settings.hpp"
#include "reduce/arguments.hpp"
#include "reduce/device_kernels.hpp"

namespace mpx::detail {
namespace {

int index_on_machine(const Group& group) {
  return static_cast<int>(std::ranges::find(group.machine_ranks, group.rank) -
                          group.machine_ranks.begin());
}

}  // namespace

Candidates candidates_for(const Device& wanted, const Group& group) {
  if (wanted.index != Device::kAutomatic) return {{wanted.index, wanted.index, wanted.index}};
  Candidates own;
  attempt([&] {
    const int count = cuda_device_count();
    own = {{thread_has_context() ? current_device() : Candidates::kNone, launchers_local_rank(),
            index_on_machine(group)}};
    std::ranges::replace_if(
        own.devices, [&](int device) { return device >= count; }, Candidates::kNone);
  });
  return own;
}

int choose_device(const Device& wanted, const Group& group, std::span<const Candidates> all) {
  if (wanted.index != Device::kAutomatic) return wanted.index;
  const int count = cuda_device_count();
  // A launcher that gives each rank a GPU of its own hides the others.
  if (count == 1) return 0;
  const auto& own = all[group.rank].devices;
  for (std::size_t kind = 0; kind + 1 < own.size(); ++kind) {
    std::set<int> taken;
    for (const int rank : group.machine_ranks) taken.insert(all[rank].devices[kind]);
    if (taken.size() == group.machine_ranks.size() && *taken.begin() >= 0) return own[kind];
  }
  if (own.back() >= 0) return own.back();
  reject(group.hosts[group.rank] + " has " + std::to_string(group.machine_ranks.size()) +
         " ranks, but " + std::to_string(count) + " GPUs; each rank needs one of its own");
}

}  // namespace mpx::detail
