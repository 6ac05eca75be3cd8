#include "state/optimizer.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "comm/compare.hpp"
#include "reduce/arguments.hpp"
#include "reduce/names.hpp"
#include "state/values.hpp"

namespace mpx::detail {
namespace {

auto name_in(const std::vector<Parameter>& parameters) {
  return [&](std::size_t index) { return std::string_view(parameters[index].name); };
}

std::vector<Buffer> weights_of(const std::vector<Parameter>& parameters) {
  std::vector<Buffer> weights(parameters.size());
  std::ranges::transform(parameters, weights.begin(), &Parameter::value);
  return weights;
}

}  // namespace

Optimizer::Optimizer(const Communicator& communicator, std::vector<Parameter> list,
                     const AdamWOptions& initial)
    : comm(communicator),
      parameters(std::move(list)),
      options(initial),
      steps(std::vector<std::int64_t>(parameters.size())) {
  const Fault fault = attempt([&] {
    check_options(options);
    Place place({});
    check_parameters(parameters, options, place);
    device = place.device();
    if (device != Device::cpu() && device != comm.device()) {
      reject("the parameters are on " + to_string(device) + ", but the communicator's device is " +
             to_string(comm.device()));
    }

    by_name.resize(parameters.size());
    std::iota(by_name.begin(), by_name.end(), 0);
    std::ranges::sort(by_name, {}, name_in(parameters));
    updater = make_updater(device);
    shard = Shard(parameters, options, parts_in(Runs::bounded), comm.rank(), device);
  });
  const auto describe_all = [&](Fingerprint& fingerprint) {
    describe(fingerprint, options);
    describe(fingerprint, parameters, options);
    fingerprint.add("the parameters' device", to_string(Device{device.type}));
  };
  id = agree(comm, {"ShardedAdamW", fault, describe_all}, random_bits())[0];
}

std::vector<Part> Optimizer::parts_in(Runs runs) const {
  std::vector<std::size_t> counts(parameters.size());
  std::ranges::transform(parameters, counts.begin(),
                         [](const Parameter& p) { return p.value.count; });
  return partition(counts, comm.size(), std::max<std::size_t>(options.block_size, 128), runs);
}

void Optimizer::check_index(std::size_t parameter) const {
  if (parameter < parameters.size()) return;
  reject("there is no parameter " + std::to_string(parameter) + " among " +
         std::to_string(parameters.size()));
}

void Optimizer::check_whole() const {
  if (!damage) return;
  reject(std::string("the state is not whole, since a load or a step failed half way (") +
         damage->what() + "); load a checkpoint again");
}

std::size_t Optimizer::index_of(std::string_view name) const {
  const auto found = std::ranges::lower_bound(by_name, name, {}, name_in(parameters));
  if (found != by_name.end() && parameters[*found].name == name) return *found;
  std::vector<std::string_view> known(parameters.size());
  std::ranges::transform(by_name, known.begin(), name_in(parameters));
  reject("there is no " + title(name) + near_names(name, known));
}

void Optimizer::set_options(const AdamWOptions& changed) {
  check_options(changed);
  if (changed.state != options.state || changed.block_size != options.block_size ||
      changed.master != options.master || changed.grad_shard != options.grad_shard) {
    reject(
        "master, grad_shard, state and block_size cannot change; save a checkpoint, and load it "
        "into a new optimizer");
  }
  for (const Parameter& parameter : parameters) {
    about([&] { return title(parameter.name); },
          [&] {
            if (hyperparameters(changed, parameter.group).amsgrad !=
                hyperparameters(options, parameter.group).amsgrad) {
              reject("amsgrad cannot change, since it decides which state is kept");
            }
          });
  }
  options = changed;
}

void Optimizer::compare_weights(const Agreement& agreement, Stream stream) const {
  const auto difference = compare(comm, weights_of(parameters), stream, agreement,
                                  [&](std::size_t index) { return title(parameters[index].name); });
  if (!difference) return;
  const bool first_is_right = difference->outlier_ranks[0] != 0;
  throw Error(
      ErrorCode::mismatch,
      std::string(agreement.operation) + ": " + difference->message +
          ". Nothing was changed. Load a checkpoint" +
          (first_is_right ? ", or call reload_weights() on all ranks to take rank 0's" : ""));
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the weights.
void Optimizer::take_first_ranks_weights() {
  const std::vector<Buffer> weights = weights_of(parameters);
  kernels().wait_for_all();
  comm.broadcast(weights, /*root=*/0).wait();
  for (const Holding& part : shard.holdings()) {
    if (part.has_remainder) {
      clear_remainders(part, kernels());
    } else {
      LocalCall local(Place({}, device));
      convert_pair(local, part.weights, part.masters(), {});
      local.finish();
    }
  }
  kernels().wait({});
}

Result Optimizer::gather_weights(const std::function<bool(std::size_t)>& wanted, Stream stream,
                                 Status* status) {
  call.clear();
  const int rank = comm.rank();
  for (const Part& part : shard.parts()) {
    if (!wanted(part.parameter)) continue;
    call.add_in_place(slice(parameters[part.parameter].value, part.first, part.count), part.owner,
                      rank);
  }
  return call.submit(comm,
                     {.collective = Collective::allgather, .stream = stream, .status = status});
}

AdamWMemory Optimizer::memory() const {
  AdamWMemory memory = shard.memory();
  memory.bookkeeping +=
      bytes_of(parameters) + bytes_of(by_name) + bytes_of(steps.last_known()) + call.bytes();
  const std::size_t inside = std::string().capacity();
  for (const Parameter& parameter : parameters) {
    if (parameter.shape) memory.bookkeeping += bytes_of(*parameter.shape);
    for (const std::string* text : {&parameter.name, &parameter.group}) {
      if (text->capacity() > inside) memory.bookkeeping += text->capacity() + 1;
    }
  }
  return memory;
}

}  // namespace mpx::detail
