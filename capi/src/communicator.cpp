// The communicator and its collectives.
#include <chrono>
#include <utility>

#include "boundary.hpp"
#include "handles.hpp"
#include "mpx/error.hpp"

namespace mpx::capi {
namespace {

void read(const mpx_comm_options_t* given, CommOptions& options) {
  const mpx_comm_options_t c = read_options(given, MPX_COMM_OPTIONS_INIT);
  if (c.timeout != MPX_UNSET) options.timeout = std::chrono::duration<double>(c.timeout);
  if (c.algorithm != MPX_UNSET) options.algorithm = enum_of<Algorithm>(c.algorithm, "algorithm");
  if (c.check_arguments != MPX_UNSET) options.check_arguments = c.check_arguments != 0;
  if (!std::in_range<int>(c.ranks_per_host)) invalid("ranks_per_host is out of range");
  if (c.ranks_per_host != MPX_UNSET) options.ranks_per_host = static_cast<int>(c.ranks_per_host);
  options.device = {enum_of<DeviceType>(c.device_type, "device_type"), c.device_index};
  if (c.warn_after != MPX_UNSET && c.warn_after != 0)
    options.warn_after = std::chrono::duration<double>(c.warn_after);
  if (c.history_dir != nullptr) options.history_dir = c.history_dir;
  if (c.compress == MPX_UNSET || c.compress == MPX_COMPRESS_DEFAULT) return;
  if (c.compress < MPX_COMPRESS_DEFAULT || c.compress > MPX_COMPRESS_OFF)
    invalid("compress is " + std::to_string(c.compress) + ", but must be from 0 to 3");
  options.compress = static_cast<Compress>(c.compress - 1);
}

void read(const mpx_reduce_options_t* given, ReduceOptions& options) {
  const mpx_reduce_options_t c = read_options(given, MPX_REDUCE_OPTIONS_INIT);
  options = {.op = op_of(c.op),
             .accum = dtype_of(c.accum, "accum"),
             .scale = c.scale,
             .wire = wire_of(c.wire),
             .counts = numbers_of(c.counts, c.counts_length, "counts"),
             .stream = stream_of(c.stream),
             .status = status_of(c.status),
             .feedback = feedback_of(c.feedback),
             .async = c.async != 0};
}

void read(const mpx_gather_options_t* given, GatherOptions& options) {
  const mpx_gather_options_t c = read_options(given, MPX_GATHER_OPTIONS_INIT);
  options = {.check_inf = c.check_inf != 0,
             .wire = wire_of(c.wire),
             .counts = numbers_of(c.counts, c.counts_length, "counts"),
             .stream = stream_of(c.stream),
             .status = status_of(c.status),
             .feedback = feedback_of(c.feedback),
             .async = c.async != 0};
}

void read(const mpx_broadcast_options_t* given, BroadcastOptions& options) {
  const mpx_broadcast_options_t c = read_options(given, MPX_BROADCAST_OPTIONS_INIT);
  options = {.check_inf = c.check_inf != 0,
             .stream = stream_of(c.stream),
             .status = status_of(c.status),
             .async = c.async != 0};
}

// The arguments that every collective with data has.
struct Collective {
  template <class Options, class Given, class Start>
  mpx_error_t run(const Given* given, const Start& start) const {
    return guarded(function, [&] {
      Wanted wanted(result);
      Buffers buffers;
      Options options;
      read_or_refuse(comm_of(comm), [&] {
        read(given, options);
        buffers.read_inputs(inputs, length, "inputs");
        buffers.read_outputs(outputs, length, "outputs");
        wanted.allocate();
      });
      wanted.give({start(*comm->comm, buffers.inputs(), buffers.outputs(), options)});
    });
  }

  mpx_error_t allreduce(const mpx_reduce_options_t* given) const {
    return run<ReduceOptions>(given, [](const Communicator& on, const auto&... arguments) {
      return on.allreduce(arguments...);
    });
  }

  mpx_error_t reduce_scatter(const mpx_reduce_options_t* given) const {
    return run<ReduceOptions>(given, [](const Communicator& on, const auto&... arguments) {
      return on.reduce_scatter(arguments...);
    });
  }

  mpx_error_t allgather(const mpx_gather_options_t* given) const {
    return run<GatherOptions>(given, [](const Communicator& on, const auto&... arguments) {
      return on.allgather(arguments...);
    });
  }

  mpx_error_t broadcast(int root, const mpx_broadcast_options_t* given) const {
    return run<BroadcastOptions>(
        given, [&](const Communicator& on, ConstBufferList from, BufferList to,
                   const BroadcastOptions& how) { return on.broadcast(from, to, root, how); });
  }

  const char* function;
  mpx_comm_t comm;
  const mpx_buffer_t* inputs;
  const mpx_buffer_t* outputs;
  std::size_t length;
  mpx_result_t* result;
};

}  // namespace

void connect(const mpx_comm_options_t* options, mpx_comm_t* comm,
             const std::function<Communicator(const CommOptions&)>& make) {
  CommOptions chosen;
  try {
    required(comm, "comm") = nullptr;
    read(options, chosen);
  } catch (const Error& error) {
    chosen.refusal = error.what();
    guarded("set-up", [&] { make(chosen); });
    throw;
  }
  const Communicator made = make(chosen);
  try {
    *comm = new mpx_comm{std::make_shared<const Communicator>(made)};
  } catch (const std::bad_alloc&) {
    detail::fail_collectively("making the handle", made);
  }
}

}  // namespace mpx::capi

using namespace mpx;
using namespace mpx::capi;

void mpx_comm_destroy(mpx_comm_t comm) { delete comm; }

mpx_error_t mpx_comm_rank(mpx_comm_t comm, int* rank) {
  return guarded(__func__, [&] { required(rank, "rank") = comm_of(comm).rank(); });
}

mpx_error_t mpx_comm_size(mpx_comm_t comm, int* size) {
  return guarded(__func__, [&] { required(size, "size") = comm_of(comm).size(); });
}

mpx_error_t mpx_comm_host(mpx_comm_t comm, int rank, const char** name) {
  return guarded(__func__, [&] { required(name, "name") = comm_of(comm).host(rank).c_str(); });
}

mpx_error_t mpx_comm_get_info(mpx_comm_t comm, mpx_comm_info_t* info) {
  return guarded(__func__, [&] {
    const Communicator& own = comm_of(comm);
    write_struct(
        info,
        {0, own.timeout().count(), own.scratch_bytes(), static_cast<int32_t>(own.algorithm()),
         static_cast<int32_t>(own.device().type), own.device().index},
        "info");
  });
}

mpx_error_t mpx_comm_get_counters(mpx_comm_t comm, mpx_counters_t* counters) {
  return guarded(__func__, [&] {
    const Counters all = comm_of(comm).counters();
    write_struct(counters,
                 {0, all.calls, all.within_host.messages, all.within_host.bytes,
                  all.between_hosts.messages, all.between_hosts.bytes, all.waiting.count()},
                 "counters");
  });
}

mpx_error_t mpx_comm_drain(mpx_comm_t comm) {
  return guarded(__func__, [&] { comm_of(comm).drain(); });
}

mpx_error_t mpx_comm_refuse(mpx_comm_t comm, const char* reason) {
  return guarded(__func__, [&] { comm_of(comm).refuse(reason != nullptr ? reason : ""); });
}

mpx_error_t mpx_allreduce(mpx_comm_t comm, const mpx_buffer_t* input, const mpx_buffer_t* output,
                          const mpx_reduce_options_t* options, mpx_result_t* result) {
  return Collective{__func__, comm, input, output, 1, result}.allreduce(options);
}

mpx_error_t mpx_allreduce_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                               const mpx_buffer_t* outputs, size_t length,
                               const mpx_reduce_options_t* options, mpx_result_t* result) {
  return Collective{__func__, comm, inputs, outputs, length, result}.allreduce(options);
}

mpx_error_t mpx_reduce_scatter(mpx_comm_t comm, const mpx_buffer_t* input,
                               const mpx_buffer_t* output, const mpx_reduce_options_t* options,
                               mpx_result_t* result) {
  return Collective{__func__, comm, input, output, 1, result}.reduce_scatter(options);
}

mpx_error_t mpx_reduce_scatter_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                                    const mpx_buffer_t* outputs, size_t length,
                                    const mpx_reduce_options_t* options, mpx_result_t* result) {
  return Collective{__func__, comm, inputs, outputs, length, result}.reduce_scatter(options);
}

mpx_error_t mpx_allgather(mpx_comm_t comm, const mpx_buffer_t* input, const mpx_buffer_t* output,
                          const mpx_gather_options_t* options, mpx_result_t* result) {
  return Collective{__func__, comm, input, output, 1, result}.allgather(options);
}

mpx_error_t mpx_allgather_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                               const mpx_buffer_t* outputs, size_t length,
                               const mpx_gather_options_t* options, mpx_result_t* result) {
  return Collective{__func__, comm, inputs, outputs, length, result}.allgather(options);
}

mpx_error_t mpx_broadcast(mpx_comm_t comm, const mpx_buffer_t* input, const mpx_buffer_t* output,
                          int root, const mpx_broadcast_options_t* options, mpx_result_t* result) {
  return Collective{__func__, comm, input, output, 1, result}.broadcast(root, options);
}

mpx_error_t mpx_broadcast_list(mpx_comm_t comm, const mpx_buffer_t* inputs,
                               const mpx_buffer_t* outputs, size_t length, int root,
                               const mpx_broadcast_options_t* options, mpx_result_t* result) {
  return Collective{__func__, comm, inputs, outputs, length, result}.broadcast(root, options);
}

mpx_error_t mpx_barrier(mpx_comm_t comm, const mpx_barrier_options_t* options,
                        mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    Stream stream;
    read_or_refuse(comm_of(comm), [&] {
      stream = stream_of(read_options(options, MPX_BARRIER_OPTIONS_INIT).stream);
      wanted.allocate();
    });
    wanted.give({comm->comm->barrier({stream})});
  });
}
