// mpx over MPI. It is in the library only if MPI was found when the library was built.
#pragma once

#include <mpi.h>

#include "mpx/communicator.hpp"
#include "mpx/export.hpp"
#include "mpx/options.hpp"

namespace mpx {

/// Collective over `comm`, an intracommunicator. The result works on a duplicate, so its messages
/// never meet the program's, and `comm` may be freed. It may be destroyed after MPI_Finalize.
///
/// Its calls count as MPI calls: from a thread other than the one that started MPI they need
/// MPI_THREAD_SERIALIZED or more. mpx serializes its own. Asynchronous calls run in the background
/// only under MPI_THREAD_MULTIPLE, and must have finished before MPI_Finalize.
///
/// With `MPX_TRANSPORT=tcp`, MPI serves only this call, and messages go over mpx's own TCP.
///
/// Throws Error if MPI is not running, an option is invalid on any rank, or a rank is late.
MPX_EXPORT Communicator from_mpi(MPI_Comm comm, const CommOptions& options = {});

}  // namespace mpx
