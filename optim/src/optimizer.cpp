#include "optimizer.hpp"

#include <utility>

#include "mpx/local.hpp"
#include "random_bits.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"

#include "update.hpp"

namespace mpx::detail {

Optimizer::Optimizer(const Communicator& communicator, std::vector<Parameter> list,
                     const AdamWOptions& initial)
    : comm(communicator), parameters(std::move(list)), options(initial), steps(parameters.size()) {
  const Fault fault = attempt([&] {
    check_options(options);
    check_parameters(parameters, options);
    shard = Shard(parameters, options, comm.rank(), comm.size());
  });
  const auto describe_all = [&](Terms& terms) {
    describe(terms, options);
    describe(terms, parameters, options);
  };
  id = agree(comm, "ShardedAdamW", fault, describe_all,
             {static_cast<double>(random_bits() >> 11)})[0][0];
  take_first_ranks_weights();
}

void Optimizer::check_index(std::size_t parameter) const {
  if (parameter < parameters.size()) return;
  refuse("there is no parameter " + std::to_string(parameter) + " among " +
         std::to_string(parameters.size()));
}

void Optimizer::check_whole() const {
  if (damage.empty()) return;
  refuse("the state is not whole, since a load failed half way (" + damage +
         "); load a checkpoint again");
}

void Optimizer::set_options(const AdamWOptions& changed) {
  check_options(changed);
  if (changed.state != options.state || changed.block_size != options.block_size) {
    refuse(
        "state and block_size cannot change; save a checkpoint, and load it into a new optimizer");
  }
  for (const Parameter& parameter : parameters) {
    about([&] { return title(parameter.name); },
          [&] {
            if (hyperparameters(changed, parameter.group).amsgrad !=
                hyperparameters(options, parameter.group).amsgrad) {
              refuse("amsgrad cannot change, since it decides which state is kept");
            }
          });
  }
  options = changed;
}

void Optimizer::take_first_ranks_weights() {
  std::vector<Buffer> weights;
  weights.reserve(parameters.size());
  for (const Parameter& parameter : parameters) weights.push_back(parameter.value);
  comm.broadcast(weights, /*root=*/0);
  for (const Holding& part : shard.holdings()) convert(part.weights, {part.master, part.count});
}

void Optimizer::gather_weights(const std::function<bool(std::size_t)>& wanted) {
  call.clear();
  const int rank = comm.rank();
  for (const Part& part : shard.parts()) {
    if (!wanted(part.parameter)) continue;
    call.add_in_place(slice(parameters[part.parameter].value, part.first, part.count), part.owner,
                      rank);
  }
  call.submit(comm, {.collective = Collective::allgather});
}

void Optimizer::gather_state(std::size_t parameter, StateKind kind, const Buffer& output) {
  const StandardFloatMode mode;
  const Fault fault = attempt([&] {
    check_whole();
    check_index(parameter);
    const Parameter& given = parameters[parameter];
    if (kind > StateKind::max_second_moment) refuse("that is not a valid kind of state");
    if (kind == StateKind::max_second_moment && !hyperparameters(options, given.group).amsgrad) {
      refuse(title(given.name) + " has no amsgrad");
    }
    check_host_floats(output, "the output");
    if (output.dtype != DType::fp32 || output.count != given.value.count) {
      refuse("the output must be " + std::to_string(given.value.count) + " of fp32");
    }
    if (overlap(output, given.value)) refuse("the output overlaps the weights");
  });
  agree(comm, "ShardedAdamW::gather_state", fault, [&](Terms& terms) {
    terms.add("the parameter", parameters[parameter].name);
    terms.add("the kind of state", static_cast<double>(kind));
  });

  call.clear();
  for (const Part& part : shard.parts_of(parameter)) {
    const Buffer elements = slice(output, part.first, part.count);
    call.add_in_place(elements, part.owner, comm.rank());
    const Holding* held = shard.holding(part);
    if (held == nullptr) continue;
    if (kind == StateKind::master) {
      refresh_master(*held);
      convert({held->master, part.count}, elements);
    } else {
      decode_blocks(held->moments[static_cast<std::size_t>(kind) - 1], part.count,
                    static_cast<float*>(elements.data));
    }
  }
  call.submit(comm, {.collective = Collective::allgather});
}

AdamWMemory Optimizer::memory() const {
  AdamWMemory memory = shard.memory();
  memory.bookkeeping += bytes_of(parameters) + bytes_of(steps) + call.bytes();
  const std::size_t inside = std::string().capacity();
  for (const Parameter& parameter : parameters) {
    for (const std::string* text : {&parameter.name, &parameter.group}) {
      if (text->capacity() > inside) memory.bookkeeping += text->capacity() + 1;
    }
  }
  return memory;
}

}  // namespace mpx::detail
