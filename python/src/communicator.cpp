#include <cmath>
#include <utility>

#include "binding.hpp"
#include "mpx/error.hpp"
#include "mpx/tcp.hpp"

namespace mpx::python {
namespace {

// A world of one, which sends nothing.
class Alone final : public Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  Batch post(std::span<const Send> /*sends*/, std::span<const Receive> /*receives*/,
             Stream /*stream*/) override {
    return 0;
  }
  std::vector<int> wait(Batch /*batch*/, Stream /*stream*/, Deadline /*deadline*/) override {
    return {};
  }
  bool abort() noexcept override { return true; }
};

CommOptions comm_options(std::optional<double> timeout, std::optional<std::string_view> algorithm,
                         std::string_view device, std::optional<bool> check_arguments,
                         std::optional<int> ranks_per_host,
                         std::optional<std::string_view> compress, std::optional<double> warn_after,
                         std::optional<std::string> history_dir) {
  CommOptions options{.device = parse_device(device),
                      .check_arguments = check_arguments,
                      .ranks_per_host = ranks_per_host,
                      .history_dir = std::move(history_dir)};
  if (warn_after) options.warn_after = std::chrono::duration<double>(*warn_after);
  if (timeout) options.timeout = std::chrono::duration<double>(*timeout);
  if (algorithm) options.algorithm = parse_algorithm(*algorithm);
  if (compress) options.compress = parse_compress(*compress);
  return options;
}

// The library alone reads MPX_WARN_AFTER. Set-up reports what is invalid.
double warn_after_of(const CommOptions& options) try {
  return Communicator(std::make_shared<Alone>(), {.warn_after = options.warn_after})
      .warn_after()
      .count();
} catch (const Error&) {
  return INFINITY;
}

// A collective's arguments. Making them is all that can fail on one rank alone.
struct Arguments {
  std::vector<ConstBuffer> inputs = {};
  std::vector<Buffer> outputs = {};
  ReduceOptions options;
  std::optional<ErrorFeedback> feedback;
  std::optional<Status> status;
  bool check_inf = false;
  int root = 0;

  ReduceOptions& reducing() {
    options.feedback = feedback ? &*feedback : nullptr;
    options.status = status ? &*status : nullptr;
    return options;
  }
};

Arguments arguments_of(const Views& inputs, const Views& outputs, std::uintptr_t stream, bool async,
                       std::string_view op, std::string_view accum, double scale,
                       std::string_view wire, std::vector<std::size_t> counts,
                       std::optional<ErrorFeedback> feedback, const std::optional<Status>& status,
                       bool check_inf, int root) {
  Arguments arguments{.options = {.op = parse_op(op),
                                  .accum = parse_dtype(accum),
                                  .scale = scale,
                                  .wire = parse_wire(wire),
                                  .counts = std::move(counts),
                                  .stream = stream_at(stream),
                                  .async = async},
                      .feedback = std::move(feedback),
                      .status = status,
                      .check_inf = check_inf,
                      .root = root};
  for (const View* view : inputs) arguments.inputs.push_back(view->input());
  for (const View* view : outputs) arguments.outputs.push_back(view->buffer);
  return arguments;
}

Result allreduce(const Communicator& comm, Arguments& call) {
  return comm.allreduce(call.inputs, call.outputs, call.reducing());
}

Result reduce_scatter(const Communicator& comm, Arguments& call) {
  return comm.reduce_scatter(call.inputs, call.outputs, call.reducing());
}

Result allgather(const Communicator& comm, Arguments& call) {
  const ReduceOptions& given = call.reducing();
  return comm.allgather(call.inputs, call.outputs,
                        {.check_inf = call.check_inf,
                         .wire = given.wire,
                         .counts = given.counts,
                         .stream = given.stream,
                         .status = given.status,
                         .feedback = given.feedback,
                         .async = given.async});
}

Result broadcast(const Communicator& comm, Arguments& call) {
  const ReduceOptions& given = call.reducing();
  return comm.broadcast(call.inputs, call.outputs, call.root,
                        {.check_inf = call.check_inf,
                         .stream = given.stream,
                         .status = given.status,
                         .async = given.async});
}

std::optional<std::tuple<std::vector<std::size_t>, std::vector<int>, std::string>> compare(
    const Communicator& comm, const Arguments& call) {
  const std::optional<Difference> found = comm.compare(call.inputs, {call.options.stream});
  if (!found) return std::nullopt;
  return std::tuple(found->indices, found->outlier_ranks, found->message);
}

auto counters_of(const Communicator& comm) {
  const Counters all = comm.counters();
  return std::tuple(all.calls, all.within_host.messages, all.within_host.bytes,
                    all.between_hosts.messages, all.between_hosts.bytes, all.waiting.count());
}

}  // namespace

void bind_communicator(nb::module_& module) {
  using nb::arg;
  nb::class_<ErrorFeedback>(module, "ErrorFeedback")
      .def(nb::init<>())
      .def("undo",
           [](ErrorFeedback& feedback, std::uintptr_t stream) { feedback.undo(stream_at(stream)); })
      .def("set_loss_scale", &ErrorFeedback::set_loss_scale);

  bind_opaque<Arguments>(module, "Arguments");
  module.def("arguments", &arguments_of, arg("inputs"), arg("outputs"), arg("stream"),
             arg("async_op"), arg("op") = "sum", arg("accum") = "fp32", arg("scale") = 1.0,
             arg("wire") = "exact", arg("counts") = std::vector<std::size_t>(),
             arg("feedback") = nb::none(), arg("status") = nb::none(), arg("check_inf") = false,
             arg("root") = 0);

  nb::class_<CommOptions>(module, "CommOptions").def("warn_after", &warn_after_of);
  module.def("comm_options", &comm_options, arg("timeout").none(), arg("algorithm").none(),
             arg("device"), arg("check_arguments").none(), arg("ranks_per_host").none(),
             arg("compress") = nb::none(), arg("warn_after") = nb::none(),
             arg("history_dir") = nb::none());

  module.def("refusing_options",
             [](std::string why) { return CommOptions{.refusal = std::move(why)}; });

  nb::class_<Communicator>(module, "Communicator")
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def_prop_ro("device", [](const Communicator& comm) { return to_string(comm.device()); })
      .def_prop_ro("algorithm",
                   [](const Communicator& comm) { return to_string(comm.algorithm()); })
      .def_prop_ro("timeout", [](const Communicator& comm) { return comm.timeout().count(); })
      .def(
          "set_timeout",
          [](const Communicator& comm, double seconds) {
            comm.set_timeout(std::chrono::duration<double>(seconds));
          },
          WithoutGil())
      .def("abort", &Communicator::abort)
      .def("host", &Communicator::host)
      .def("counters", &counters_of)
      .def("drain", &Communicator::drain, WithoutGil())
      .def("compare", &compare, Collective())
      .def("allreduce", &allreduce, Collective())
      .def("reduce_scatter", &reduce_scatter, Collective())
      .def("allgather", &allgather, Collective())
      .def("broadcast", &broadcast, Collective())
      .def(
          "barrier",
          [](const Communicator& comm, std::uintptr_t stream) {
            comm.barrier({stream_at(stream)});
          },
          Collective())
      .def("refuse", &Communicator::refuse, WithoutGil())
      .def("refuse_for_memory", &Communicator::refuse_for_memory, WithoutGil());
  module.def(
      "alone",
      [](const CommOptions& options) { return Communicator(std::make_shared<Alone>(), options); },
      WithoutGil());

  nb::class_<TcpEndpoint>(module, "TcpEndpoint")
      .def(nb::init<std::string_view>(), WithoutGil())
      .def_prop_ro("address", &TcpEndpoint::address)
      .def(
          "connect",
          [](TcpEndpoint& endpoint, const std::vector<std::string>& addresses,
             const CommOptions& options) { return endpoint.connect(addresses, options); },
          WithoutGil());
}

}  // namespace mpx::python
