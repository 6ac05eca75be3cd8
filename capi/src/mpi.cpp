#include "mpx/mpi.hpp"

#include "boundary.hpp"
#include "mpx/mpx_mpi.h"

mpx_error_t mpx_comm_from_mpi(MPI_Comm mpi_comm, const mpx_comm_options_t* options,
                              mpx_comm_t* comm) {
  return mpx::capi::guarded(__func__, [&] {
    mpx::capi::connect(options, comm, [&](const mpx::CommOptions& chosen) {
      return mpx::from_mpi(mpi_comm, chosen);
    });
  });
}
