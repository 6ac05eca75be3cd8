#include "state/access.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

#include "mpx/local.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "state/values.hpp"

namespace mpx::detail {
namespace {

// Elements that are staged at a time. It is a multiple of every block size.
constexpr std::size_t kStagedCount = std::size_t{1} << 18;
constexpr int kStepCount = -1;  // Among the kinds of edits.

void check_state(const Optimizer& optimizer, std::size_t parameter, StateKind kind,
                 const ConstBuffer& values, std::string_view role, Place place) {
  optimizer.check_whole();
  optimizer.check_index(parameter);
  const Parameter& given = optimizer.parameters[parameter];
  if (kind > StateKind::max_second_moment) reject("that is not a valid kind of state");
  if (kind == StateKind::max_second_moment &&
      !hyperparameters(optimizer.options, given.group).amsgrad) {
    reject(title(given.name) + " has no amsgrad");
  }
  check_floats(values, role, place);
  if (values.dtype != DType::fp32 || values.count != given.value.count) {
    reject(std::string(role) + " must be " + std::to_string(given.value.count) + " of fp32");
  }
}

void store_weights(const ConstBuffer& values, const Buffer& weights, Kernels& kernels) {
  std::vector<float> staged(std::min(kStagedCount, values.count));
  for (std::size_t done = 0; done < values.count; done += kStagedCount) {
    const std::size_t count = std::min(kStagedCount, values.count - done);
    mpx::convert(slice(values, done, count), Buffer{staged.data(), count, weights.dtype});
    kernels.upload(slice(weights, done, count).data, staged.data(), count * width(weights.dtype));
  }
}

void decode_state(const Optimizer& optimizer, const Holding& held, StateKind kind,
                  const Buffer& output) {
  Kernels& kernels = optimizer.kernels();
  if (kind == StateKind::master) {
    optimizer.updater->refresh_master(held, {});
    optimizer.updater->flush();
    kernels.wait({});
  }
  std::vector<float> staged(std::min(kStagedCount, held.count));
  for (std::size_t done = 0; done < held.count; done += kStagedCount) {
    const Holding chunk = held.slice(done, std::min(kStagedCount, held.count - done));
    kind == StateKind::master
        ? load_masters(chunk, staged.data(), kernels)
        : load_moment(chunk.moments, moment_of(kind), {staged.data(), chunk.count}, kernels);
    kernels.upload(slice(output, done, chunk.count).data, staged.data(),
                   chunk.count * sizeof(float));
  }
}

void describe_edits(Fingerprint& fingerprint, const Optimizer& optimizer) {
  std::uint64_t hash = 0;
  for (const auto& [key, value] : optimizer.edits) {
    const std::array<std::uint64_t, 3> edit = {key.first, static_cast<std::uint64_t>(key.second),
                                               value};
    hash = XXH3_64bits_withSeed(edit.data(), sizeof edit, hash);
  }
  fingerprint.add("the hash of the state that was set, which every rank must set alike,",
                  optimizer.edits.empty() ? "" : std::to_string(hash));
}

}  // namespace

void gather_state(Optimizer& optimizer, std::size_t parameter, StateKind kind,
                  const Buffer& output) {
  const StandardFloatMode mode;
  const Device& device = optimizer.device;
  optimizer.kernels().wait_for_all();
  const Fault fault = attempt([&] {
    check_state(optimizer, parameter, kind, output, "the output", Place({}, device));
    if (overlap(output, optimizer.parameters[parameter].value))
      reject("the output overlaps the weights");
  });
  const auto describe_call = [&](Fingerprint& fingerprint) {
    fingerprint.add("the parameter", optimizer.parameters[parameter].name);
    fingerprint.add("the kind of state", static_cast<int>(kind));
    describe_edits(fingerprint, optimizer);
  };
  agree(optimizer.comm, {"ShardedAdamW::gather_state", fault, describe_call});

  optimizer.call.clear();
  for (const Part& part : optimizer.shard.parts_of(parameter)) {
    const Buffer elements = slice(output, part.first, part.count);
    optimizer.call.add_in_place(elements, part.owner, optimizer.comm.rank());
    const Holding* held = optimizer.shard.holding(part);
    if (held != nullptr) decode_state(optimizer, *held, kind, elements);
  }
  optimizer.call.submit(optimizer.comm, {.collective = Collective::allgather}).wait();
}

void check_moment(std::span<const float> values, StateKind kind) {
  // Larger ones would round to inf in bf16.
  constexpr float kLargest = largest_value(DType::bf16);
  const float least = kind == StateKind::first_moment ? -kLargest : 0;
  const auto bad = std::find_if(values.begin(), values.end(), [&](float value) {
    return !(value >= least && value <= kLargest);
  });
  if (bad == values.end()) return;
  reject("element " + std::to_string(bad - values.begin()) + " of a moment is " +
         number_text(*bad) + ", but moments are finite, and second moments are not negative");
}

void check_masters(std::span<const float> values, std::size_t first, const Parameter& parameter,
                   ErrorCode code) {
  const DType dtype = parameter.value.dtype;
  if (dtype == DType::fp32) return;
  // Half way from the largest value to the next power of two.
  const float limit = dtype == DType::fp16 ? 0x1.ffep15F : 0x1.ffp127F;
  const auto bad = std::ranges::find_if(
      values, [&](float value) { return std::abs(value) >= limit && std::isfinite(value); });
  if (bad == values.end()) return;
  throw Error(code, title(parameter.name) + ": element " +
                        std::to_string(first + (bad - values.begin())) + " is " +
                        number_text(*bad) + ", which would be inf in " +
                        std::string(to_string(dtype)) + "; keep it in a wider type");
}

void set_state(Optimizer& optimizer, std::size_t parameter, StateKind kind,
               const ConstBuffer& values) {
  const StandardFloatMode mode;
  check_state(optimizer, parameter, kind, values, "the values", Place({}, Device::cpu()));
  const Parameter& given = optimizer.parameters[parameter];
  if (overlap(values, given.value)) reject("the values overlap the weights");
  if (!is_one(values.multiplier)) reject("the values take no multiplier");
  const auto* const floats = static_cast<const float*>(values.data);
  if (kind == StateKind::master) {
    check_masters({floats, values.count}, 0, given, ErrorCode::invalid_argument);
  } else {
    about([&] { return title(given.name); }, [&] { check_moment({floats, values.count}, kind); });
  }

  Kernels& kernels = optimizer.kernels();
  kernels.wait_for_all();
  if (kind == StateKind::master) store_weights(values, given.value, kernels);
  for (const Part& part : optimizer.shard.parts_of(parameter)) {
    const Holding* held = optimizer.shard.holding(part);
    if (held == nullptr) continue;
    if (kind == StateKind::master) {
      store_masters(floats + part.first, *held, kernels);
    } else {
      store_moment({floats + part.first, part.count}, moment_of(kind), held->moments, kernels);
    }
  }
  optimizer.edits[{parameter, static_cast<int>(kind)}] =
      XXH3_64bits(floats, values.count * sizeof(float));
}

void set_step_count(Optimizer& optimizer, std::size_t parameter, std::int64_t steps) {
  optimizer.check_index(parameter);
  check_range("the step count", steps, 0, kLargestCounter);
  optimizer.steps.edit([&](std::span<std::int64_t> all) { all[parameter] = steps; });
  optimizer.edits[{parameter, kStepCount}] = steps;
}

void describe(Fingerprint& fingerprint, const Optimizer& optimizer) {
  describe(fingerprint, optimizer.options);
  describe_edits(fingerprint, optimizer);
}

}  // namespace mpx::detail
