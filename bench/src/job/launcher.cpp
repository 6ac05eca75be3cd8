#include "job/launcher.hpp"

#include <cstdlib>

namespace mpx::bench {

Launcher::Variable Launcher::first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* const text = std::getenv(name);
    if (text != nullptr && *text != '\0') return {name, std::strtol(text, nullptr, 10)};
  }
  return {};
}

// The lists start with the innermost launcher, since mpirun may run in a step of Slurm's.
Launcher::Launcher()
    : rank_(first_set({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "RANK", "SLURM_PROCID"})),
      size_(first_set({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "WORLD_SIZE",
                       "SLURM_STEP_NUM_TASKS"})) {}

std::string Launcher::missing_ranks(int ranks) const {
  if (size_.name != nullptr ? size_.value <= ranks : rank_.value < ranks) return {};
  const Variable& sign = size_.name != nullptr ? size_ : rank_;
  return std::string(sign.name) + " is " + std::to_string(sign.value) + ", but only " +
         std::to_string(ranks) + (ranks == 1 ? " rank has" : " ranks have") +
         " joined. Use the mpirun of the MPI that mpx was built with, or give srun an --mpi that "
         "it supports";
}

}  // namespace mpx::bench
