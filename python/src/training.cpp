// The loss scaler, the optimizer and checkpoints.
#include <algorithm>
#include <utility>

#include "binding.hpp"
#include "commands.hpp"
#include "mpx/checkpoint.hpp"
#include "mpx/checkpoint_reader.hpp"
#include "mpx/error.hpp"

namespace mpx::python {
namespace {

using nb::arg;
using Indices = std::vector<std::size_t>;
// lr, beta1, beta2, eps, weight_decay, amsgrad and maximize. A group's name is its index.
using Group = std::tuple<double, double, double, double, double, bool, bool>;

LossScalerOptions scaler_options(std::string_view mode, double init_scale, double growth_factor,
                                 double backoff_factor, std::int64_t growth_interval,
                                 double min_scale, double max_scale, std::int64_t hysteresis,
                                 std::int64_t max_consecutive_skips) {
  return {parse_scaler_mode(mode), init_scale, growth_factor, backoff_factor,
          growth_interval,         min_scale,  max_scale,     hysteresis,
          max_consecutive_skips};
}

bool unscale(LossScaler& scaler, const Views& gradients, std::uintptr_t stream) {
  std::vector<Buffer> buffers;
  for (const View* view : gradients) buffers.push_back(view->buffer);
  return scaler.unscale(buffers, stream_at(stream)).found_inf();
}

// A DLPack capsule of the scale, which keeps the scaler alive.
nb::object scale_on(const LossScaler& scaler, std::string_view name) {
  const Device device = parse_device(name);
  const bool on_host = device == Device::cpu();
  return nb::ndarray<float>(const_cast<float*>(scaler.scale_on(device)), {1}, nb::find(scaler), {},
                            nb::dtype<float>(),
                            on_host ? nb::device::cpu::value : nb::device::cuda::value,
                            on_host ? 0 : device.index)
      .cast();
}

void bind_scaler(nb::module_& module) {
  bind_opaque<LossScalerOptions>(module, "ScalerOptions");
  module.def("scaler_options", &scaler_options);
  nb::class_<LossScaler>(module, "LossScaler")
      .def(nb::init<const Communicator&, const LossScalerOptions&>(), WithoutGil())
      .def_prop_ro("scale", &LossScaler::scale, WithoutGil())
      .def("scale_on", &scale_on)
      .def("unscale", &unscale, WithoutGil())
      .def("found_inf", &LossScaler::found_inf, WithoutGil())
      .def("record", &LossScaler::record)
      .def("update", &LossScaler::update_as_agreed, WithoutGil())
      .def("save_state", &LossScaler::save_state, WithoutGil())
      .def("load_state", &LossScaler::load_state, WithoutGil());
}

AdamWOptions adamw_options(const std::vector<Group>& groups, std::optional<double> max_grad_norm,
                           double norm_type, std::string_view accum, std::string_view wire,
                           std::string_view state, std::size_t block_size, std::uint64_t seed,
                           std::string_view master, std::string_view grad_shard,
                           std::int64_t compare_every) {
  AdamWOptions options{.max_grad_norm = max_grad_norm,
                       .norm_type = norm_type,
                       .accum = parse_dtype(accum),
                       .wire = parse_wire(wire),
                       .state = parse_state_format(state),
                       .block_size = block_size,
                       .seed = seed,
                       .master = parse_master_format(master),
                       .grad_shard = parse_dtype(grad_shard),
                       .compare_every = compare_every};
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const auto& [lr, beta1, beta2, eps, decay, amsgrad, maximize] = groups[i];
    options.groups[std::to_string(i)] = {lr, beta1, beta2, eps, decay, amsgrad, maximize};
  }
  return options;
}

Parameter parameter_of(std::string name, const View& weights, Indices shape, std::size_t group,
                       std::optional<std::string_view> state) {
  Parameter parameter{
      .name = std::move(name), .value = weights.buffer, .group = std::to_string(group)};
  parameter.shape = std::move(shape);
  if (state) parameter.state = parse_state_format(*state);
  return parameter;
}

void set_gradients(ShardedAdamW& adam, const Indices& indices,
                   const std::vector<std::optional<const View*>>& gradients) {
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const View* const view = gradients.at(i).value_or(nullptr);
    adam.set_gradient(indices[i], view != nullptr ? view->input() : ConstBuffer());
  }
}

GradientTransfer reduce_async(ShardedAdamW& adam, const Indices& indices, const LossScaler* scaler,
                              std::uintptr_t stream) {
  return scaler != nullptr ? adam.reduce_async(indices, *scaler, stream_at(stream))
                           : adam.reduce_async(indices, stream_at(stream));
}

// Returns whether the gradients are finite, their norm, and the stalled fraction.
template <auto kTry>
std::optional<std::tuple<bool, float, float>> try_part(ShardedAdamW& adam, bool ready,
                                                       LossScaler* scaler, std::uintptr_t stream) {
  const std::optional<GradientCheck> check = (adam.*kTry)(ready, scaler, stream_at(stream));
  if (!check) return std::nullopt;
  return std::tuple(!check->found_inf(), check->grad_norm(), check->stalled_fraction());
}

bool apply(ShardedAdamW& adam, LossScaler* scaler, std::uintptr_t stream) {
  return scaler != nullptr ? adam.apply(*scaler, stream_at(stream)) : adam.apply(stream_at(stream));
}

std::optional<QueuedStep> try_queue_step(ShardedAdamW& adam, bool ready, LossScaler* scaler,
                                         const View* lr_factor, std::uintptr_t stream) {
  const void* const factor = lr_factor != nullptr ? lr_factor->buffer.data : nullptr;
  return adam.try_queue_step(ready, scaler, {stream_at(stream), static_cast<const float*>(factor)});
}

std::tuple<bool, float> outcome_of(const QueuedStep& step) {
  const StepResult result = step.get();
  return {result.applied(), result.grad_norm()};
}

void bind_optimizer(nb::module_& module) {
  bind_opaque<AdamWOptions>(module, "AdamWOptions");
  module.def("adamw_options", &adamw_options, arg("groups"), arg("max_grad_norm").none(),
             arg("norm_type"), arg("accum"), arg("wire"), arg("state"), arg("block_size"),
             arg("seed"), arg("master"), arg("grad_shard"), arg("compare_every") = 0);
  bind_opaque<Parameter>(module, "Parameter");
  module.def("parameter", &parameter_of, arg("name"), arg("weights"), arg("shape"), arg("group"),
             arg("state").none());
  nb::class_<GradientTransfer>(module, "GradientTransfer")
      .def("ready", &GradientTransfer::ready)
      .def("wait", &GradientTransfer::wait, WithoutGil());
  nb::class_<QueuedStep>(module, "QueuedStep").def("get", &outcome_of, WithoutGil());

  nb::class_<ShardedAdamW>(module, "AdamW")
      .def(nb::init<const Communicator&, std::vector<Parameter>, const AdamWOptions&>(),
           WithoutGil())
      .def("options", &ShardedAdamW::options)
      .def("set_options", &ShardedAdamW::set_options, WithoutGil())
      .def("set_error_feedback", &ShardedAdamW::set_error_feedback, WithoutGil())
      .def("set_gradients", &set_gradients, WithoutGil())
      .def("reduce_async", &reduce_async, arg("indices"), arg("scaler").none(), arg("stream"),
           WithoutGil())
      .def(
          "accumulate",
          [](ShardedAdamW& adam, std::uintptr_t stream) { adam.accumulate(stream_at(stream)); },
          Collective())
      .def("try_finish", &try_part<&ShardedAdamW::try_finish>, arg("ready"), arg("scaler").none(),
           arg("stream"), Collective())
      .def("apply", &apply, arg("scaler").none(), arg("stream"), Collective())
      .def("try_step", &try_part<&ShardedAdamW::try_step>, arg("ready"), arg("scaler").none(),
           arg("stream"), Collective())
      .def("try_queue_step", &try_queue_step, arg("ready"), arg("scaler").none(),
           arg("lr_factor").none(), arg("stream"), Collective())
      .def("discard", &ShardedAdamW::discard, WithoutGil())
      .def(
          "compare_weights",
          [](const ShardedAdamW& adam, std::uintptr_t stream) {
            adam.compare_weights(stream_at(stream));
          },
          Collective())
      .def("reload_weights", &ShardedAdamW::reload_weights, WithoutGil())
      .def("step_count", &ShardedAdamW::step_count, WithoutGil())
      .def("set_step_count", &ShardedAdamW::set_step_count, WithoutGil())
      .def(
          "gather_state",
          [](const ShardedAdamW& adam, std::size_t index, std::uint8_t kind, const View& output) {
            adam.gather_state(index, static_cast<StateKind>(kind), output.buffer);
          },
          WithoutGil())
      .def(
          "set_state",
          [](ShardedAdamW& adam, std::size_t index, std::uint8_t kind, const View& values) {
            adam.set_state(index, static_cast<StateKind>(kind), values.input());
          },
          WithoutGil())
      .def(
          "memory",
          [](const ShardedAdamW& adam) {
            const AdamWMemory memory = adam.memory();
            return std::tuple(memory.moments, memory.master, memory.gradients, memory.bookkeeping);
          },
          WithoutGil());
}

// The parameters' names, the counts of the buffers that can be loaded here, and the id.
using Contents = std::tuple<std::vector<std::string>,
                            std::vector<std::tuple<std::string, std::size_t>>, std::string>;

std::optional<Contents> inspect(const std::string& directory, const Communicator& comm) {
  const std::optional<CheckpointInfo> info = inspect_checkpoint(directory, comm);
  if (!info) return std::nullopt;
  Contents contents(info->parameters, {}, info->id);
  for (const CheckpointInfo::Entry& entry : info->buffers) {
    if (entry.loadable) std::get<1>(contents).emplace_back(entry.name, entry.count);
  }
  return contents;
}

// Each one's name, type and shape.
auto weights_of(const CheckpointReader& reader) {
  std::vector<std::tuple<std::string, std::string, Indices>> all;
  for (const StoredWeights& each : reader.weights())
    all.emplace_back(each.name, each.type, each.shape);
  return all;
}

void read_weights(CheckpointReader& reader, std::size_t index, const View& bytes) {
  if (index >= reader.weights().size() || bytes.buffer.count != reader.weights()[index].bytes)
    throw Error(ErrorCode::invalid_argument, "the buffer does not fit that tensor");
  auto* next = static_cast<std::byte*>(bytes.buffer.data);
  reader.read(index,
              [&](std::span<const std::byte> piece) { next = std::ranges::copy(piece, next).out; });
}

void bind_checkpoints(nb::module_& module) {
  using Buffers = const std::vector<NamedBuffer>&;
  bind_opaque<NamedBuffer>(module, "NamedBuffer");
  module.def("shared_buffer", [](const std::string& name, const View& view) {
    return NamedBuffer{name, view.buffer};
  });
  module.def("feedback_buffer", [](const std::string& name, const ErrorFeedback& feedback) {
    return NamedBuffer{name, feedback.state(), /*per_rank=*/true};
  });
  nb::class_<CheckpointReader>(module, "CheckpointReader")
      .def(nb::init<std::string, bool>(), WithoutGil())
      .def("weights", &weights_of)
      .def("read", &read_weights, WithoutGil());
  module.def("checkpoint_command", &checkpoint_command, WithoutGil());
  module.def("inspect_checkpoint", &inspect, WithoutGil());
  module.def(
      "save_checkpoint",
      [](const std::string& directory, const ShardedAdamW& adam, const LossScaler* scaler,
         Buffers buffers) {
        scaler != nullptr ? save_checkpoint(directory, adam, *scaler, buffers)
                          : save_checkpoint(directory, adam, buffers);
      },
      arg("directory"), arg("optimizer"), arg("scaler").none(), arg("buffers"), WithoutGil());
  module.def(
      "load_checkpoint",
      [](const std::string& directory, ShardedAdamW& adam, LossScaler* scaler, Buffers buffers) {
        scaler != nullptr ? load_checkpoint(directory, adam, *scaler, buffers)
                          : load_checkpoint(directory, adam, buffers);
      },
      arg("directory"), arg("optimizer"), arg("scaler").none(), arg("buffers"), WithoutGil());
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_scaler(module);
  bind_optimizer(module);
  bind_checkpoints(module);
}

}  // namespace mpx::python
