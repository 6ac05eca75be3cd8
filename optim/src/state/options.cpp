#include "state/options.hpp"

#include <cmath>
#include <limits>
#include <set>

#include "reduce/arguments.hpp"
#include "reduce/host/quantizer.hpp"
#include "reduce/json_writer.hpp"
#include "reduce/names.hpp"
#include "reduce/runtime/extents.hpp"
#include "scaler/norm.hpp"
#include "state/formats.hpp"

namespace mpx {
namespace {

constexpr std::array kStateFormats = {StateFormat::fp32,     StateFormat::bf16, StateFormat::fp16,
                                      StateFormat::fp8,      StateFormat::hif8, StateFormat::mxfp8,
                                      StateFormat::adaptive8};

constexpr std::array<detail::Names, kStateFormats.size()> kNames = {{{"fp32", "float float32 f32"},
                                                                     {"bf16", "bfloat16"},
                                                                     {"fp16", "half float16 f16"},
                                                                     {"fp8", "float8 f8"},
                                                                     {"hif8", "hifloat8"},
                                                                     {"mxfp8"},
                                                                     {"adaptive8"}}};

constexpr std::array<detail::Names, 2> kMasterNames = {{kNames[0], {"remainder"}}};

}  // namespace

std::span<const StateFormat> all_state_formats() { return kStateFormats; }

std::string_view to_string(StateFormat format) {
  return detail::canonical_name(kNames, "state format", static_cast<std::size_t>(format));
}

StateFormat parse_state_format(std::string_view name) {
  return kStateFormats[detail::parse_name(kNames, "state format", name)];
}

std::string_view to_string(MasterFormat format) {
  return detail::canonical_name(kMasterNames, "master format", static_cast<std::size_t>(format));
}

MasterFormat parse_master_format(std::string_view name) {
  return static_cast<MasterFormat>(detail::parse_name(kMasterNames, "master format", name));
}

namespace detail {
namespace {

void check_group(const Hyperparameters& group) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  check_value(group.lr >= 0 && group.lr <= kLargest, "lr", group.lr, "finite and not negative");
  check_value(group.beta1 >= 0 && group.beta1 < 1, "beta1", group.beta1, "at least 0 and below 1");
  check_value(group.beta2 >= 0 && group.beta2 < 1, "beta2", group.beta2, "at least 0 and below 1");
  // Without it, a zero gradient would make its weight NaN.
  check_value(group.eps >= 1e-30 && group.eps <= kLargest, "eps", group.eps,
              "finite and at least 1e-30");
  check_value(group.weight_decay >= 0 && group.weight_decay <= kLargest, "weight_decay",
              group.weight_decay, "finite and not negative");
}

void check_parameter(const Parameter& parameter, const AdamWOptions& options, Place& place) {
  check_floats(parameter.value, "the value", place);
  if (width(parameter.value.dtype) == 1) {
    reject("weights are fp32, bf16 or fp16, not " + std::string(to_string(parameter.value.dtype)));
  }
  if (parameter.shape) {
    double count = 1;
    for (const std::size_t extent : *parameter.shape) count *= static_cast<double>(extent);
    if (count != static_cast<double>(parameter.value.count)) {
      reject("its shape is " + shape_text(*parameter.shape) + ", but it has " +
             std::to_string(parameter.value.count) + " elements");
    }
  }
  check_gradient(parameter, place);
  hyperparameters(options, parameter.group);
  to_string(parameter.state.value_or(options.state));
}

void describe_group(Fingerprint& fingerprint, const Hyperparameters& group) {
  for_each_hyperparameter(
      [&](const char* name, auto value) { fingerprint.add(name, static_cast<double>(value)); },
      group);
}

}  // namespace

std::string title(std::string_view parameter) {
  return "parameter '" + std::string(parameter) + "'";
}

std::string shape_text(std::span<const std::size_t> shape) {
  std::string text = "[";
  for (const std::size_t extent : shape)
    text.append(text.size() > 1 ? ", " : "").append(std::to_string(extent));
  return text + "]";
}

Hyperparameters hyperparameters(const AdamWOptions& options, std::string_view group) {
  ParamGroupOptions own;
  if (!group.empty()) {
    const auto found = options.groups.find(group);
    if (found == options.groups.end())
      reject("the options have no group '" + std::string(group) + "'");
    own = found->second;
  }
  Hyperparameters result{};
  for_each_hyperparameter([](const char* /*name*/, auto& value, const auto& set,
                             auto usual) { value = set.value_or(usual); },
                          result, own, options);
  return result;
}

void check_options(const AdamWOptions& options) {
  check_group(hyperparameters(options, {}));
  for (const auto& group : options.groups) {
    check_name(group.first, "group");
    about([&] { return "group '" + group.first + "'"; },
          [&] { check_group(hyperparameters(options, group.first)); });
  }
  if (options.max_grad_norm) check_max_norm(*options.max_grad_norm, "max_grad_norm");
  check_norm_type(options.norm_type);
  if (!is_float(options.accum)) reject("accum must be a float type");
  to_string(options.wire);
  to_string(options.state);
  check_block_size(options.block_size);
  to_string(options.master);
  check_range("compare_every", options.compare_every, 0, kLargestCounter);
  if (options.grad_shard != DType::fp32 && options.grad_shard != DType::bf16)
    reject("grad_shard is fp32 or bf16, not " + std::string(to_string(options.grad_shard)));
}

void check_gradient(const Parameter& parameter, Place& place) {
  if (parameter.gradient.data == nullptr) return;
  check_floats(parameter.gradient, "the gradient", place);
  if (parameter.gradient.count == parameter.value.count) return;
  reject("the gradient has " + std::to_string(parameter.gradient.count) +
         " elements, but the value has " + std::to_string(parameter.value.count));
}

void check_parameters(std::span<const Parameter> parameters, const AdamWOptions& options,
                      Place& place) {
  std::set<std::string_view> names;
  Extents extents;
  for (const Parameter& parameter : parameters) {
    check_name(parameter.name, "parameter");
    about([&] { return title(parameter.name); },
          [&] { check_parameter(parameter, options, place); });
    extents.add(parameter.value, names.size(), /*written=*/true);
    if (!names.insert(parameter.name).second)
      reject("two parameters are named '" + parameter.name + "'");
  }
  if (const auto clash = extents.find_clash()) {
    reject("parameters '" + parameters[clash->first].name + "' and '" +
           parameters[clash->second].name +
           "' share memory; list tied weights once, with the sum of their gradients");
  }
}

void describe(Fingerprint& fingerprint, const AdamWOptions& options) {
  describe_group(fingerprint, hyperparameters(options, {}));
  fingerprint.add("the number of groups", options.groups.size());
  for (const auto& group : options.groups) {
    fingerprint.add("the name of a group", group.first);
    fingerprint.about("group", group.first);
    describe_group(fingerprint, hyperparameters(options, group.first));
    fingerprint.about({});
  }
  fingerprint.add("max_grad_norm", options.max_grad_norm.value_or(INFINITY));
  fingerprint.add("norm_type", options.norm_type);
  fingerprint.add("accum", options.accum);
  fingerprint.add("wire", options.wire);
  fingerprint.add("state", options.state);
  fingerprint.add("block_size", options.block_size);
  fingerprint.add("seed", options.seed);
  fingerprint.add("master", to_string(options.master));
  fingerprint.add("grad_shard", options.grad_shard);
  fingerprint.add("compare_every", options.compare_every);
}

void describe(Fingerprint& fingerprint, std::span<const Parameter> parameters,
              const AdamWOptions& options) {
  fingerprint.add("the number of parameters", parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    fingerprint.add("the name of parameter " + std::to_string(i), parameter.name);
    fingerprint.about("parameter", parameter.name);
    fingerprint.add("the count", parameter.value.count);
    fingerprint.add("the shape", parameter.shape ? shape_text(*parameter.shape) : "");
    fingerprint.add("the dtype", parameter.value.dtype);
    fingerprint.add("the group", parameter.group);
    fingerprint.add("the state format", to_string(parameter.state.value_or(options.state)));
    fingerprint.add("in_norm", parameter.in_norm);
    fingerprint.about({});
  }
}

MomentFormats::MomentFormats(StateFormat state, std::size_t block_size, bool amsgrad)
    : count(amsgrad ? 3 : 2) {
  const auto& [usual, second] = kMoments.at(static_cast<std::size_t>(state));
  const auto kept_as = [&](const BlockFormat& format, DType type) {
    return amsgrad && type != format.dtype ? BlockFormat{type} : format;
  };
  const BlockFormat first = kept_as(usual, amsgrad_first(usual.dtype));
  const BlockFormat kept = kept_as(second, amsgrad_second(second.dtype));
  formats = {first, kept, kept};
  for (BlockFormat& format : formats) {
    // Formats without scales follow the first moment, so that the moments' tiles are alike.
    format.block_size =
        first.scale == BlockScale::amax && is_scaled(first.dtype) ? block_size : kMxBlock;
    format = completed(format);
  }
}

}  // namespace detail
}  // namespace mpx
