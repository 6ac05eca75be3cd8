// The C API's ways to see a stall or a silent corruption. mpx.h has the rules for all calls.
#ifndef MPX_MPX_DIAGNOSTICS_H
#define MPX_MPX_DIAGNOSTICS_H

#include "mpx/mpx_comm.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

/// A wait that has lasted `warn_after`, or twice as long as at its last report. It lasts only for
/// the handler's call.
typedef struct mpx_long_wait {
  size_t struct_size;
  const char* call;     ///< Such as "allreduce #12".
  const char* message;  ///< All of this in one line, with the hosts.
  const int* late;      ///< The ranks that it waits for, which may be waiting themselves.
  size_t late_length;
  double seconds;
  int64_t rank;
} mpx_long_wait_t;

/// The handler gets the long waits of all communicators, in place of `MPX_LOG=warn`. NULL removes
/// it. It runs on the thread that waits, which may be one of mpx's, so it must be brief and call no
/// collective. Waits inside an mpx_transport_t are not reported.
MPX_API mpx_error_t mpx_set_long_wait_handler(void (*handler)(const mpx_long_wait_t* wait,
                                                              void* context),
                                              void* context);

/// Writes the last calls of each of this process's communicators to `directory`, for mpx-history.
/// Any thread may call it at any time, but not a signal handler.
MPX_API mpx_error_t mpx_dump_history(const char* directory);

/// Collective. Sets `*differ` to whether these buffers' bytes differ between the ranks. `odd` may
/// be NULL. If not, it has a byte for each rank, which is set to whether that rank's copy is not
/// the most common one. After a tie, as between two ranks, that is so for all. With buffers on a
/// GPU, it waits for the stream.
MPX_API mpx_error_t mpx_compare(mpx_comm_t comm, const mpx_buffer_t* buffers, size_t length,
                                void* stream, int* differ, uint8_t* odd);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif
