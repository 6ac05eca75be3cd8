// The C API over MPI. It is in the library only if MPI was found when the library was built.
#ifndef MPX_MPX_MPI_H
#define MPX_MPX_MPI_H

#include <mpi.h>

#include "mpx/mpx.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Creates a communicator from an MPI intracommunicator. Collective over `mpi_comm`. The result
/// uses a duplicate, so `mpi_comm` may be freed. It may be destroyed after MPI_Finalize.
///
/// Its calls count as MPI calls. Asynchronous ones run in the background only under
/// MPI_THREAD_MULTIPLE, and must have finished before MPI_Finalize.
MPX_API mpx_error_t mpx_comm_from_mpi(MPI_Comm mpi_comm, const mpx_comm_options_t* options,
                                      mpx_comm_t* comm);

#ifdef __cplusplus
}
#endif

#endif
