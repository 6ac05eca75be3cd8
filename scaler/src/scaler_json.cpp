// The stored form of a scaler.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "reduce/float_mode.hpp"
#include "scaler/scaler_core.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::string_view kFormat = "mpx-loss-scaler";
constexpr std::int64_t kVersion = 1;

template <class T>
void read(const Field& field, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    value = field.flag();
  } else if constexpr (std::is_integral_v<T>) {
    value = field.whole();
  } else {
    if (field.number() < 0) field.fail("is negative");
    value = static_cast<T>(field.number());
  }
}

template <class List>
void read_list(const Field& field, std::size_t most, List& list) {
  for (const Field& item : field.items()) {
    if (list.size() == most) field.fail("has more than " + std::to_string(most) + " entries");
    typename List::value_type value{};
    read(item, value);
    if (!std::isfinite(static_cast<double>(value))) item.fail("is not finite");
    list.push_back(value);
  }
}

void write_fp8(JsonWriter& json, const Fp8State& fp8) {
  json.member("recipe", to_string(fp8.options.recipe));
  json.member("history_length", fp8.options.history_length);
  json.member("amax_rule", to_string(fp8.options.amax_rule));
  json.member("margin", fp8.options.margin);
  json.key("tensors").object([&] {
    for (const auto& named : fp8.tensors) {
      if (!named.second.shared) continue;
      json.key(named.first).object([&] {
        json.member("role", to_string(named.second.role));
        json.member("history", named.second.history);
      });
    }
  });
}

Fp8State read_fp8(const Field& stored) {
  Fp8State fp8{{.recipe = parse_fp8_recipe(stored["recipe"].text()),
                .history_length = stored["history_length"].whole(),
                .amax_rule = parse_amax_rule(stored["amax_rule"].text()),
                .margin = stored["margin"].whole()}};
  check_options(fp8.options);
  for (const auto& [name, entry] : stored["tensors"].members()) {
    check_name(name, "tensor");
    Fp8Tensor& tensor = fp8.tensors[std::string(name)];
    tensor = {.role = parse_tensor_role(entry["role"].text()), .shared = true};
    read_list(entry["history"], fp8.options.history_length, tensor.history);
    if (std::count(tensor.history.begin(), tensor.history.end(), 0.0F) != 0)
      entry.fail("has an amax of 0");
  }
  return fp8;
}

ScalerSnapshot read_own(const Field& stored) {
  if (stored["format"].text() != kFormat) bad_format("it is not the state of a loss scaler");
  stored.check_version(kVersion);
  // In two statements, since g++ 12 destroys a nested aggregate twice if a later initializer
  // throws.
  ScalerSnapshot snapshot;
  snapshot.fp8 = read_fp8(stored["fp8"]);
  ScalerState& state = snapshot.state;
  state.options.mode = parse_scaler_mode(stored["mode"].text());
  state.options.fp8 = snapshot.fp8.options;
  ScalerState::for_each_field(state,
                              [&](const char* name, auto& value) { read(stored[name], value); });
  read_list(stored["recent_overflows"], kRecentSteps, state.recent_flags);
  read_list(stored["recent_grad_norms"], kRecentSteps, state.recent_norms);
  if (state.overflows > state.steps) stored["overflows"].fail("is more than 'steps'");
  return snapshot;
}

ScalerSnapshot read_grad_scaler(const Field& stored, const LossScalerOptions& current) {
  ScalerSnapshot snapshot{ScalerState::start(current), {current.fp8}};
  ScalerState& state = snapshot.state;
  read(stored["scale"], state.scale);
  read(stored["growth_factor"], state.options.growth_factor);
  read(stored["backoff_factor"], state.options.backoff_factor);
  read(stored["growth_interval"], state.options.growth_interval);
  read(stored["_growth_tracker"], state.clean_steps);
  return snapshot;
}

}  // namespace

void write_scaler(JsonWriter& json, const ScalerSnapshot& snapshot) {
  const ScalerState& state = snapshot.state;
  json.object([&] {
    json.member("format", kFormat);
    json.member("version", kVersion);
    json.member("mode", to_string(state.options.mode));
    ScalerState::for_each_field(state,
                                [&](const char* name, auto value) { json.member(name, value); });
    json.member("recent_overflows", state.recent_flags.oldest_first());
    json.member("recent_grad_norms", state.recent_norms.oldest_first());
    json.key("fp8").object([&] { write_fp8(json, snapshot.fp8); });
  });
}

ScalerSnapshot read_scaler(const Field& stored, const LossScalerOptions& current) {
  return as_stored([&] {
    // What has any key of mpx's own must have them all, so that nothing is dropped unseen.
    const bool own = stored.has("format") || stored.has("version") || stored.has("mode");
    ScalerSnapshot snapshot = own ? read_own(stored) : read_grad_scaler(stored, current);
    check_options(snapshot.state.options);
    check_scale("scale", snapshot.state.scale);
    return snapshot;
  });
}

}  // namespace detail

std::string LossScaler::save_state() const {
  const detail::StandardFloatMode mode;
  detail::JsonWriter json;
  detail::write_scaler(json, core_->snapshot());
  return json.take();
}

void LossScaler::load_state(std::string_view json) try {
  const detail::StandardFloatMode mode;
  detail::ScalerSnapshot snapshot;
  const detail::Fault fault = detail::attempt([&] {
    const detail::Document stored(json);
    snapshot = detail::read_scaler(detail::Field(stored), options());
  });
  detail::agree(core_->comm,
                {"LossScaler::load_state", fault,
                 [&](detail::Fingerprint& fingerprint) { snapshot.describe(fingerprint); }});
  core_->restore(std::move(snapshot));
} catch (const std::exception&) {
  detail::fail_collectively("LossScaler::load_state", core_->comm);
}

}  // namespace mpx
