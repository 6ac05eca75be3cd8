// The optimizer.
#include <limits>
#include <optional>

#include "boundary.hpp"
#include "handles.hpp"

using namespace mpx;
using namespace mpx::capi;

namespace {

ShardedAdamW& adamw_of(mpx_adamw_t adamw) { return required(adamw, "adamw").adamw; }

StateFormat format_of(mpx_state_format_t format) { return enum_of<StateFormat>(format, "state"); }

StateKind kind_of(mpx_state_kind_t kind) { return enum_of<StateKind>(kind, "kind"); }

template <class T, class Given>
std::optional<T> unless_unset(Given value) {
  return value != MPX_UNSET ? std::optional(static_cast<T>(value)) : std::nullopt;
}

AdamWOptions options_of(const mpx_adamw_options_t* given) {
  const mpx_adamw_options_t c = read_options(given, MPX_ADAMW_OPTIONS_INIT);
  if (c.block_size < 0) invalid("block_size is " + std::to_string(c.block_size));
  return {.lr = c.lr,
          .beta1 = c.beta1,
          .beta2 = c.beta2,
          .eps = c.eps,
          .weight_decay = c.weight_decay,
          .amsgrad = c.amsgrad != 0,
          .maximize = c.maximize != 0,
          .max_grad_norm = unless_unset<double>(c.max_grad_norm),
          .norm_type = c.norm_type,
          .accum = dtype_of(c.accum, "accum"),
          .wire = wire_of(c.wire),
          .state = format_of(c.state),
          .block_size = static_cast<std::size_t>(c.block_size),
          .seed = c.seed,
          .master = enum_of<MasterFormat>(c.master, "master"),
          .grad_shard = dtype_of(c.grad_shard, "grad_shard"),
          .compare_every = c.compare_every};
}

ParamGroupOptions group_of(const mpx_param_group_t& c) {
  return {unless_unset<double>(c.lr),           unless_unset<double>(c.beta1),
          unless_unset<double>(c.beta2),        unless_unset<double>(c.eps),
          unless_unset<double>(c.weight_decay), unless_unset<bool>(c.amsgrad),
          unless_unset<bool>(c.maximize)};
}

template <class Options>
auto& group_named(Options& options, const char* name) {
  const auto found = options.groups.find(text_of(name, "the group's name"));
  if (found == options.groups.end()) invalid("there is no group '" + std::string(name) + "'");
  return found->second;
}

ConstBuffer gradient_of(const mpx_buffer_t* gradient) {
  return gradient != nullptr ? read_input(gradient, "gradient") : ConstBuffer();
}

Parameter parameter_of(const mpx_parameter_t& c) {
  Parameter parameter{
      .name = text_of(c.name, "name"),
      .value = read_output(c.value, "value"),
      .gradient = gradient_of(c.gradient),
      .group = c.group != nullptr ? c.group : "",
      .state = c.state != MPX_UNSET ? std::optional(format_of(c.state)) : std::nullopt,
      .in_norm = c.in_norm != 0};
  if (c.shape != nullptr || c.shape_length != 0)
    parameter.shape = numbers_of(c.shape, c.shape_length, "shape");
  return parameter;
}

// The other ranks discard their step when its call is refused, so this one must too.
template <class Read>
void read_in_step(mpx_adamw_t adamw, const mpx_scaler* scaler, const Read& read) {
  ShardedAdamW& own = adamw_of(adamw);
  try {
    read_or_refuse(*adamw, scaler, read);
  } catch (...) {
    own.discard();
    throw;
  }
}

void write_info(mpx_step_info_t* info, const StepResult& step) {
  write_struct(info,
               {0, step.found_inf(), step.at_floor(), step.grad_norm(), step.stalled_fraction()},
               "info");
}

// Collective. Gives `info` what `run` returns, which takes a scaler, if there is one, and a stream.
template <class Run>
void conclude(mpx_adamw_t adamw, mpx_scaler_t scaler, void* stream, mpx_step_info_t* info,
              const Run& run) {
  read_in_step(adamw, scaler, [&] {
    if (info != nullptr) read_bytes(info, nullptr, sizeof *info, "info");
  });
  const StepResult step =
      scaler != nullptr ? run(scaler->scaler, stream_of(stream)) : run(stream_of(stream));
  if (info != nullptr) write_info(info, step);
}

}  // namespace

mpx_error_t mpx_adamw_create(mpx_comm_t comm, const mpx_parameter_t* parameters,
                             size_t parameters_length, const mpx_param_group_t* groups,
                             size_t groups_length, const mpx_adamw_options_t* options,
                             mpx_adamw_t* adamw) {
  return guarded(__func__, [&] {
    store_if_wanted(adamw, nullptr);
    std::vector<Parameter> tensors;
    AdamWOptions chosen;
    read_or_refuse(comm_of(comm), [&] {
      required(adamw, "adamw");
      chosen = options_of(options);
      read_array(groups, groups_length, MPX_PARAM_GROUP_INIT(nullptr), "groups",
                 [&](const mpx_param_group_t& group) {
                   if (!chosen.groups.emplace(text_of(group.name, "name"), group_of(group)).second)
                     invalid("an earlier group has the name '" + std::string(group.name) + "'");
                 });
      read_array(parameters, parameters_length, MPX_PARAMETER_INIT(nullptr, nullptr, nullptr),
                 "parameters",
                 [&](const mpx_parameter_t& c) { tensors.push_back(parameter_of(c)); });
    });
    *adamw = new_collectively<mpx_adamw>(
        comm->comm, [&] { return ShardedAdamW(*comm->comm, std::move(tensors), chosen); });
  });
}

void mpx_adamw_destroy(mpx_adamw_t adamw) { delete adamw; }

mpx_error_t mpx_adamw_step(mpx_adamw_t adamw, mpx_scaler_t scaler, void* stream,
                           mpx_step_info_t* info) {
  return guarded(__func__, [&] {
    conclude(adamw, scaler, stream, info,
             [&](auto&&... arguments) { return adamw->adamw.step(arguments...); });
  });
}

mpx_error_t mpx_adamw_queue_step(mpx_adamw_t adamw, mpx_scaler_t scaler, const float* lr_factor,
                                 void* stream, mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    read_in_step(adamw, scaler, [&] { wanted.allocate(); });
    const QueueOptions options = {stream_of(stream), lr_factor};
    wanted.give({.call = {},
                 .step = scaler != nullptr ? adamw->adamw.queue_step(scaler->scaler, options)
                                           : adamw->adamw.queue_step(options)});
  });
}

mpx_error_t mpx_result_step_info(mpx_result_t result, mpx_step_info_t* info) {
  return guarded(__func__, [&] {
    const std::optional<QueuedStep>& step = required(result, "result").step;
    if (!step) invalid("the result is not one of mpx_adamw_queue_step()");
    write_info(info, step->get());
  });
}

mpx_error_t mpx_adamw_finish(mpx_adamw_t adamw, mpx_scaler_t scaler, void* stream,
                             mpx_step_info_t* info) {
  return guarded(__func__, [&] {
    conclude(adamw, scaler, stream, info, [&](auto&&... arguments) {
      return StepResult(adamw->adamw.finish(arguments...), /*at_floor=*/false);
    });
  });
}

mpx_error_t mpx_adamw_reduce(mpx_adamw_t adamw, const size_t* parameters, size_t length,
                             mpx_scaler_t scaler, void* stream) {
  return guarded(__func__, [&] {
    read_in_step(adamw, nullptr, [&] {
      if (length != 0) required(parameters, "parameters");
    });
    if (scaler == nullptr) return adamw->adamw.reduce({parameters, length}, stream_of(stream));
    adamw->adamw.reduce({parameters, length}, scaler->scaler, stream_of(stream));
  });
}

mpx_error_t mpx_adamw_reduce_async(mpx_adamw_t adamw, const size_t* parameters, size_t length,
                                   mpx_scaler_t scaler, void* stream, mpx_result_t* result) {
  return guarded(__func__, [&] {
    Wanted wanted(result);
    ShardedAdamW& own = adamw_of(adamw);
    try {
      if (length != 0) required(parameters, "parameters");
      wanted.allocate();
    } catch (...) {
      // The other ranks' steps stay failed until they are finished, so this one's must too.
      const std::array none = {std::numeric_limits<std::size_t>::max()};
      guarded("reduce_async", [&] { own.reduce_async(none, stream_of(stream)); });
      throw;
    }
    const std::span listed(parameters, length);
    wanted.give({{},
                 scaler != nullptr ? own.reduce_async(listed, scaler->scaler, stream_of(stream))
                                   : own.reduce_async(listed, stream_of(stream))});
  });
}

mpx_error_t mpx_adamw_accumulate(mpx_adamw_t adamw, void* stream) {
  return guarded(__func__, [&] { adamw_of(adamw).accumulate(stream_of(stream)); });
}

mpx_error_t mpx_adamw_apply(mpx_adamw_t adamw, mpx_scaler_t scaler, void* stream, int* applied) {
  return guarded(__func__, [&] {
    ShardedAdamW& own = adamw_of(adamw);
    store_if_wanted(applied, scaler != nullptr ? own.apply(scaler->scaler, stream_of(stream))
                                               : own.apply(stream_of(stream)));
  });
}

mpx_error_t mpx_adamw_discard(mpx_adamw_t adamw) {
  return guarded(__func__, [&] { adamw_of(adamw).discard(); });
}

mpx_error_t mpx_adamw_index_of(mpx_adamw_t adamw, const char* name, size_t* parameter) {
  return guarded(__func__, [&] {
    required(parameter, "parameter") = adamw_of(adamw).index_of(text_of(name, "name"));
  });
}

mpx_error_t mpx_adamw_set_gradient(mpx_adamw_t adamw, size_t parameter,
                                   const mpx_buffer_t* gradient) {
  return guarded(__func__, [&] { adamw_of(adamw).set_gradient(parameter, gradient_of(gradient)); });
}

mpx_error_t mpx_adamw_get_options(mpx_adamw_t adamw, mpx_adamw_options_t* options) {
  return guarded(__func__, [&] {
    const AdamWOptions& o = adamw_of(adamw).options();
    write_struct(options,
                 {0, o.lr, o.beta1, o.beta2, o.eps, o.weight_decay, o.amsgrad, o.maximize,
                  o.max_grad_norm.value_or(MPX_UNSET), o.norm_type, static_cast<int32_t>(o.accum),
                  static_cast<int32_t>(o.wire), static_cast<int32_t>(o.state),
                  static_cast<int32_t>(o.block_size), o.seed, static_cast<int32_t>(o.master),
                  static_cast<int32_t>(o.grad_shard), o.compare_every},
                 "options");
  });
}

mpx_error_t mpx_adamw_set_options(mpx_adamw_t adamw, const mpx_adamw_options_t* options) {
  return guarded(__func__, [&] {
    AdamWOptions changed = options_of(options);
    changed.groups = adamw_of(adamw).options().groups;
    adamw->adamw.set_options(changed);
  });
}

mpx_error_t mpx_adamw_set_lr(mpx_adamw_t adamw, double lr) {
  return guarded(__func__, [&] { adamw_of(adamw).set_lr(lr); });
}

mpx_error_t mpx_adamw_get_group(mpx_adamw_t adamw, mpx_param_group_t* group) {
  return guarded(__func__, [&] {
    const char* name = read_struct(group, MPX_PARAM_GROUP_INIT(nullptr), "group").name;
    const ParamGroupOptions& g = group_named(adamw_of(adamw).options(), name);
    const auto number = [](std::optional<double> value) { return value.value_or(MPX_UNSET); };
    const auto flag = [](std::optional<bool> value) { return value ? int{*value} : MPX_UNSET; };
    write_struct(group,
                 {0, name, number(g.lr), number(g.beta1), number(g.beta2), number(g.eps),
                  number(g.weight_decay), flag(g.amsgrad), flag(g.maximize)},
                 "group");
  });
}

mpx_error_t mpx_adamw_set_group(mpx_adamw_t adamw, const mpx_param_group_t* group) {
  return guarded(__func__, [&] {
    const mpx_param_group_t c = read_struct(group, MPX_PARAM_GROUP_INIT(nullptr), "group");
    AdamWOptions changed = adamw_of(adamw).options();
    group_named(changed, c.name) = group_of(c);
    adamw->adamw.set_options(changed);
  });
}

mpx_error_t mpx_adamw_set_error_feedback(mpx_adamw_t adamw, mpx_feedback_t feedback) {
  return guarded(__func__, [&] {
    read_in_step(adamw, nullptr, [&] { required(feedback, "feedback"); });
    adamw->adamw.set_error_feedback(feedback->feedback);
  });
}

mpx_error_t mpx_adamw_reload_weights(mpx_adamw_t adamw) {
  return guarded(__func__, [&] { adamw_of(adamw).reload_weights(); });
}

mpx_error_t mpx_adamw_compare_weights(mpx_adamw_t adamw, void* stream) {
  return guarded(__func__, [&] { adamw_of(adamw).compare_weights(stream_of(stream)); });
}

mpx_error_t mpx_adamw_gather_state(mpx_adamw_t adamw, size_t parameter, mpx_state_kind_t kind,
                                   const mpx_buffer_t* output) {
  return guarded(__func__, [&] {
    StateKind which = {};
    Buffer to;
    read_or_refuse(*required(adamw, "adamw").comm, [&] {
      which = kind_of(kind);
      to = read_output(output, "output");
    });
    adamw->adamw.gather_state(parameter, which, to);
  });
}

mpx_error_t mpx_adamw_set_state(mpx_adamw_t adamw, size_t parameter, mpx_state_kind_t kind,
                                const mpx_buffer_t* values) {
  return guarded(__func__, [&] {
    adamw_of(adamw).set_state(parameter, kind_of(kind), read_input(values, "values"));
  });
}

mpx_error_t mpx_adamw_get_step_count(mpx_adamw_t adamw, size_t parameter, int64_t* steps) {
  return guarded(__func__,
                 [&] { required(steps, "steps") = adamw_of(adamw).step_count(parameter); });
}

mpx_error_t mpx_adamw_set_step_count(mpx_adamw_t adamw, size_t parameter, int64_t steps) {
  return guarded(__func__, [&] { adamw_of(adamw).set_step_count(parameter, steps); });
}

mpx_error_t mpx_adamw_get_memory(mpx_adamw_t adamw, mpx_adamw_memory_t* memory) {
  return guarded(__func__, [&] {
    const AdamWMemory m = adamw_of(adamw).memory();
    write_struct(memory, {0, m.total(), m.moments, m.master, m.gradients, m.bookkeeping}, "memory");
  });
}

mpx_error_t mpx_adamw_get_times(mpx_adamw_t adamw, mpx_step_times_t* times) {
  return guarded(__func__, [&] {
    const StepTimes t = adamw_of(adamw).times();
    write_struct(times, {0, t.reduce.count(), t.agree.count(), t.update.count(), t.gather.count()},
                 "times");
  });
}
