// mpx over MPI. It is in the library only if MPI was found when the library was built.
#pragma once

#include <mpi.h>

#include "mpx/communicator.hpp"
#include "mpx/export.hpp"
#include "mpx/options.hpp"

namespace mpx {

/// Creates a communicator from an MPI intracommunicator. Collective over `comm`. The result uses a
/// duplicate, so its messages never match the program's, and `comm` may be freed. It may be
/// destroyed after MPI_Finalize.
///
/// Its calls count as MPI calls: from a thread other than the one that started MPI they need
/// MPI_THREAD_SERIALIZED or more. mpx serializes its own MPI calls. Asynchronous calls run in the
/// background only under MPI_THREAD_MULTIPLE, and must have finished before MPI_Finalize.
///
/// With `MPX_TRANSPORT=tcp`, MPI is used only during this call, and messages go over mpx's TCP
/// transport.
///
/// Throws Error if MPI is not running, an option is invalid on any rank, or a rank is late.
MPX_EXPORT Communicator from_mpi(MPI_Comm comm, const CommOptions& options = {});

}  // namespace mpx
