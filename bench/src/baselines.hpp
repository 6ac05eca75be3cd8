#pragma once

#include <vector>

#include "timing.hpp"

namespace mpx::bench {

// What people do without mpx for the problem that `trials` hold, and memcpy as the floor. Those
// whose counts MPI cannot express are left out.
std::vector<Contender> baselines(const std::shared_ptr<Trials>& trials, int rank);

// Collective. MPI's allreduce in place, in the buffer's own type.
void mpi_sum(const Buffer& buffer);

}  // namespace mpx::bench
