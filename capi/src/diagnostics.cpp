#include "mpx/diagnostics.hpp"

#include <algorithm>

#include "boundary.hpp"
#include "handles.hpp"

using namespace mpx;
using namespace mpx::capi;

mpx_error_t mpx_set_long_wait_handler(void (*handler)(const mpx_long_wait_t* wait, void* context),
                                      void* context) {
  return guarded(__func__, [&] {
    if (handler == nullptr) return set_long_wait_handler({});
    set_long_wait_handler([handler, context](const LongWait& wait) {
      const mpx_long_wait_t c = {sizeof c,         wait.call.c_str(), wait.message.c_str(),
                                 wait.late.data(), wait.late.size(),  wait.waited.count(),
                                 wait.rank};
      handler(&c, context);
    });
  });
}

mpx_error_t mpx_dump_history(const char* directory) {
  return guarded(__func__, [&] { dump_history(text_of(directory, "directory")); });
}

mpx_error_t mpx_compare(mpx_comm_t comm, const mpx_buffer_t* buffers, size_t length, void* stream,
                        int* differ, uint8_t* outliers) {
  return guarded(__func__, [&] {
    const Communicator& own = comm_of(comm);
    Buffers given;
    read_or_refuse(own, [&] {
      required(differ, "differ");
      given.read_inputs(buffers, length, "buffers");
    });
    const std::optional<Difference> difference = own.compare(given.inputs(), {stream_of(stream)});
    *differ = difference ? 1 : 0;
    if (outliers == nullptr) return;
    std::fill_n(outliers, own.size(), 0);
    if (!difference) return;
    for (const int rank : difference->outlier_ranks) outliers[rank] = 1;
  });
}
