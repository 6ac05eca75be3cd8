// NCCL is loaded when a communicator first needs it. So programs start where it is missing, and
// share the copy that a framework has loaded.
#pragma once

#include <nccl.h>

namespace mpx::detail {

struct Nccl {
  decltype(&ncclGetVersion) get_version;
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) comm_init_rank_config;
  decltype(&ncclCommGetAsyncError) comm_get_async_error;
  decltype(&ncclCommFinalize) comm_finalize;
  decltype(&ncclCommDestroy) comm_destroy;
  decltype(&ncclCommAbort) comm_abort;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) recv;

  // Throws an Error with the code `transport`, unless it is success or in progress.
  void check(ncclResult_t result, const char* function) const;
};

// After load_nccl().
const Nccl& nccl();

}  // namespace mpx::detail
