// The communicator and its collectives.
#include <algorithm>
#include <chrono>
#include <utility>

#include "boundary.hpp"
#include "handles.hpp"
#include "mpx/error.hpp"

namespace mpx::capi {
namespace {

class CallbackTransport final : public Transport {
 public:
  explicit CallbackTransport(const mpx_transport_t& callbacks) : c_(callbacks) {}
  CallbackTransport(const CallbackTransport&) = delete;
  CallbackTransport& operator=(const CallbackTransport&) = delete;
  ~CallbackTransport() override {
    if (c_.destroy != nullptr) c_.destroy(c_.context);
  }

  // Apart from the constructor, so that `destroy` is called if it throws.
  void prepare() {
    if (c_.post == nullptr || c_.wait == nullptr) invalid("the transport needs post and wait");
    host_ = c_.host != nullptr ? c_.host : Transport::host();
    late_.resize(std::max(c_.size, 0));
  }

  [[nodiscard]] int rank() const override { return c_.rank; }
  [[nodiscard]] int size() const override { return c_.size; }
  [[nodiscard]] std::string host() const override { return host_; }
  [[nodiscard]] bool works_in_background() const override { return c_.works_in_background != 0; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    messages_.clear();
    for (const Send& send : sends)
      messages_.push_back({const_cast<void*>(send.data), send.bytes, send.peer});
    for (const Receive& receive : receives)
      messages_.push_back({receive.data, receive.bytes, receive.peer});
    Batch batch = 0;
    check("post", c_.post(c_.context, messages_.data(), sends.size(),
                          messages_.data() + sends.size(), receives.size(), &batch));
    return batch;
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    const std::chrono::duration<double> left = deadline - std::chrono::steady_clock::now();
    std::fill(late_.begin(), late_.end(), 0);
    const mpx_error_t code = c_.wait(c_.context, batch, std::max(left.count(), 0.0), late_.data());
    if (code != MPX_ERROR_TIMEOUT) {
      check("wait", code);
      return {};
    }
    std::vector<int> peers;
    for (int peer = 0; peer < c_.size; ++peer) {
      if (late_[peer] != 0) peers.push_back(peer);
    }
    if (peers.empty())
      throw Error(ErrorCode::timeout, "the transport timed out, and named no peer");
    return peers;
  }

  bool abort() noexcept override {
    return c_.abort != nullptr && c_.abort(c_.context) == MPX_SUCCESS;
  }

  void progress() override {
    if (c_.progress != nullptr) c_.progress(c_.context);
  }

 private:
  void check(const char* callback, mpx_error_t code) const {
    if (code == MPX_SUCCESS) return;
    const char* why = c_.last_error != nullptr ? c_.last_error(c_.context) : nullptr;
    throw Error(ErrorCode::transport, "the transport's " + std::string(callback) + " failed: " +
                                          (why != nullptr ? why : "code " + std::to_string(code)));
  }

  mpx_transport_t c_;
  std::string host_;
  std::vector<mpx_message_t> messages_;
  std::vector<std::uint8_t> late_;
};

void read(const mpx_comm_options_t* given, CommOptions& options) {
  const mpx_comm_options_t c = read_options(given, MPX_COMM_OPTIONS_INIT);
  if (c.timeout != MPX_UNSET) options.timeout = std::chrono::duration<double>(c.timeout);
  if (c.algorithm != MPX_UNSET)
    options.algorithm = enum_of(c.algorithm, Algorithm::two_level, "algorithm");
  if (c.check_arguments != MPX_UNSET) options.check_arguments = c.check_arguments != 0;
  if (!std::in_range<int>(c.ranks_per_host)) invalid("ranks_per_host is out of range");
  if (c.ranks_per_host != MPX_UNSET) options.ranks_per_host = static_cast<int>(c.ranks_per_host);
  options.device = {enum_of(c.device_type, DeviceType::cuda, "device_type"), c.device_index};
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

const Communicator& comm_of(mpx_comm_t comm) { return *required(comm, "comm").comm; }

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
  } catch (const Error&) {
    // There is no communicator to refuse on yet. An invalid option fails set-up on all ranks.
    chosen.ranks_per_host = -1;
    guarded("set-up", [&] { make(chosen); });
    throw;
  }
  *comm = new mpx_comm{std::make_shared<const Communicator>(make(chosen))};
}

}  // namespace mpx::capi

using namespace mpx;
using namespace mpx::capi;

mpx_error_t mpx_comm_create(const mpx_transport_t* transport, const mpx_comm_options_t* options,
                            mpx_comm_t* comm) {
  return guarded(__func__, [&] {
    store_if_wanted(comm, nullptr);
    const auto callbacks = std::make_shared<CallbackTransport>(
        read_struct(transport, MPX_TRANSPORT_INIT, "transport"));
    callbacks->prepare();
    connect(options, comm,
            [&](const CommOptions& chosen) { return Communicator(callbacks, chosen); });
  });
}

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

mpx_error_t mpx_barrier(mpx_comm_t comm, void* stream, mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    read_or_refuse(comm_of(comm), [&] { wanted.allocate(); });
    wanted.give({comm->comm->barrier({stream_of(stream)})});
  });
}
