// Which GPU a rank takes if it names none.
#pragma once

#include <array>
#include <span>

#include "mpx/device.hpp"
#include "topology/group.hpp"

namespace mpx::detail {

// The GPUs that a rank could mean, the likeliest first: its thread's current one, that of its
// launcher's local rank, and that of its index on its machine. kNone stands for no GPU.
struct Candidates {
  static constexpr int kNone = -1;

  std::array<int, 3> devices = {kNone, kNone, kNone};
};

// It throws nothing, since choose_device() says what is wrong.
Candidates candidates_for(const Device& wanted, const Group& group);

// The first kind that gives each rank of this machine a GPU of its own. `all` is by rank.
int choose_device(const Device& wanted, const Group& group, std::span<const Candidates> all);

}  // namespace mpx::detail
