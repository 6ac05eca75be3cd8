// The C API's diagnostics for stalls and silent corruption. mpx.h has the rules for all calls.
#ifndef MPX_MPX_DIAGNOSTICS_H
#define MPX_MPX_DIAGNOSTICS_H

#include "mpx/mpx_comm.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

/// A report of a wait that has lasted `warn_after`. It is repeated each time that the wait's
/// duration doubles. The struct is valid only until the handler returns.
typedef struct mpx_long_wait {
  size_t struct_size;
  const char* call;     ///< The call's name and number, such as "allreduce #12".
  const char* message;  ///< A one-line description, with host names.
  const int* late;      ///< The ranks that it waits for, which may be waiting themselves.
  size_t late_length;
  double seconds;
  int64_t rank;
} mpx_long_wait_t;

/// Sets the function that receives the long waits of all communicators, instead of the
/// `MPX_LOG=warn` log. NULL removes it. The handler runs on the waiting thread, which may belong to
/// mpx, so it must return quickly and call no collective. Waits inside an mpx_transport_t are not
/// reported.
MPX_API mpx_error_t mpx_set_long_wait_handler(void (*handler)(const mpx_long_wait_t* wait,
                                                              void* context),
                                              void* context);

/// Writes the recent calls of each communicator in this process to `directory`, for mpx-history.
/// Any thread may call it at any time, but a signal handler may not.
MPX_API mpx_error_t mpx_dump_history(const char* directory);

/// Sets `*differ` to whether the buffers' bytes differ between the ranks. Collective. `outliers` is
/// NULL or has one byte per rank, which is set to whether that rank's copy differs from the most
/// common one. A tie, as with two ranks, marks all ranks. With device memory it waits for the
/// stream.
MPX_API mpx_error_t mpx_compare(mpx_comm_t comm, const mpx_buffer_t* buffers, size_t length,
                                void* stream, int* differ, uint8_t* outliers);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif
