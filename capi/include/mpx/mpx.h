// The C API of mpx, in C99. It needs neither mpi.h nor CUDA's headers; mpx_mpi.h adds MPI.
// A program built against one release runs with every later one.
//
// Errors. A call that can fail returns a code, and mpx_last_error() then says why. Any output
// handle is then NULL. Overflow is not an error: see mpx_result_found_inf().
//
// Collective calls. All ranks make them, in the same order. If one rank's arguments are wrong, or
// the ranks disagree, the call fails on every rank, writes nothing, and leaves the communicator
// usable. But a rank that passes NULL as the call's own handle cannot tell the others.
//
// Structs. Each starts with `struct_size`, and must be initialized with its macro, whether mpx
// reads or fills it. Options may be NULL for the defaults. Structs grow at the end, by fields whose
// default is zero. One from an older header gets the defaults for the rest, and is filled only as
// far as it goes. One from a newer header is accepted if the rest is zero. All elements of an array
// have the same `struct_size`. No struct, array or string is kept after a call has returned.
//
// Handles. Destroying one is not collective, and NULL is ignored. They may be destroyed in any
// order. One thread at a time may use each.
//
// Streams. A `stream` is a cudaStream_t, and NULL is CUDA's legacy default stream. Calls on host
// memory ignore it.
#ifndef MPX_MPX_H
#define MPX_MPX_H

#include "mpx/mpx_comm.h"
#include "mpx/mpx_diagnostics.h"
#include "mpx/mpx_optim.h"
#include "mpx/mpx_scaler.h"
#include "mpx/mpx_types.h"

#endif
