#pragma once

#include <vector>

#include "job/timing.hpp"

namespace mpx::bench {

// Collective. What people do without mpx for the problem that `trials` hold, and a copy as the
// floor. Those that MPI or NCCL cannot do are left out.
std::vector<Contender> baselines(const std::shared_ptr<Trials>& trials, Job& job);
std::vector<Contender> nccl_baselines(const std::shared_ptr<Trials>& trials, Job& job);

// Collective. MPI's allreduce, in the buffers' own type.
void mpi_sum(const ConstBuffer& input, const Buffer& output, MPI_Comm comm = MPI_COMM_WORLD);

}  // namespace mpx::bench
