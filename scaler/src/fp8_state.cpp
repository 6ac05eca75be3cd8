#include "scaler/fp8_state.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>

#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/formats.hpp"
#include "reduce/names.hpp"

namespace mpx {
namespace {

constexpr std::array<detail::Names, 3> kRecipes = {{{"e4m3", "e4m3fn"}, {"e5m2"}, {"hybrid"}}};
constexpr std::array<detail::Names, 2> kRules = {{{"max"}, {"most_recent"}}};
constexpr std::array<detail::Names, 2> kRoles = {{{"forward"}, {"gradient"}}};

}  // namespace

std::string_view to_string(Fp8Recipe recipe) {
  return detail::canonical_name(kRecipes, "fp8 recipe", static_cast<std::size_t>(recipe));
}

std::string_view to_string(AmaxRule rule) {
  return detail::canonical_name(kRules, "amax rule", static_cast<std::size_t>(rule));
}

std::string_view to_string(TensorRole role) {
  return detail::canonical_name(kRoles, "tensor role", static_cast<std::size_t>(role));
}

Fp8Recipe parse_fp8_recipe(std::string_view name) {
  return static_cast<Fp8Recipe>(detail::parse_name(kRecipes, "fp8 recipe", name));
}

AmaxRule parse_amax_rule(std::string_view name) {
  return static_cast<AmaxRule>(detail::parse_name(kRules, "amax rule", name));
}

TensorRole parse_tensor_role(std::string_view name) {
  return static_cast<TensorRole>(detail::parse_name(kRoles, "tensor role", name));
}

namespace detail {

void check_options(const Fp8Options& options) {
  to_string(options.recipe);
  to_string(options.amax_rule);
  check_range("history_length", options.history_length, 1, 65536);
  check_range("margin", options.margin, 0, 64);
}

std::int32_t rank_of(std::optional<float> amax) {
  return amax ? std::bit_cast<std::int32_t>(std::abs(*amax)) : kUnseen;
}

void Fp8Tensor::observe(float seen) {
  if (rank_of(seen) > rank_of(amax)) amax = std::abs(seen);
}

DType Fp8State::dtype(TensorRole role) const {
  to_string(role);
  const bool wide_range = options.recipe == Fp8Recipe::e5m2 ||
                          (options.recipe == Fp8Recipe::hybrid && role == TensorRole::gradient);
  return wide_range ? DType::e5m2 : DType::e4m3fn;
}

float Fp8State::scale(const Fp8Tensor& tensor) const {
  const std::vector<float>& history = tensor.history;
  if (history.empty()) return 1;
  const StandardFloatMode mode;
  const double amax = options.amax_rule == AmaxRule::max
                          ? *std::max_element(history.begin(), history.end())
                          : history.back();
  const double scale =
      std::ldexp(largest_value(dtype(tensor.role)) / amax, -static_cast<int>(options.margin));
  return StandardFloatMode::settled(static_cast<float>(std::clamp(scale, 0x1p-126, 0x1p126)));
}

bool Fp8State::has_news() const {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const auto& entry) { return entry.second.amax.has_value(); });
}

void Fp8State::describe(Fingerprint& fingerprint) const {
  fingerprint.add("fp8 recipe", options.recipe);
  fingerprint.add("history_length", options.history_length);
  fingerprint.add("amax_rule", options.amax_rule);
  fingerprint.add("margin", options.margin);
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.shared) continue;
    fingerprint.about({});
    fingerprint.add("the name of an fp8 tensor", name);
    fingerprint.about("fp8 tensor", name);
    fingerprint.add("the role", tensor.role);
    fingerprint.add("the length of the history", tensor.history.size());
    for (const float amax : tensor.history) fingerprint.add("an amax", amax);
  }
  fingerprint.about({});
}

void Fp8State::add_to_history(Fp8Tensor& tensor, float amax) const {
  if (!(amax > 0 && std::isfinite(amax))) return;
  if (std::ssize(tensor.history) >= options.history_length)
    tensor.history.erase(tensor.history.begin());
  tensor.history.push_back(amax);
}

void Fp8State::scale_gradients(double factor) {
  if (factor == 1) return;
  for (auto& [name, tensor] : tensors) {
    if (tensor.role != TensorRole::gradient) continue;
    for (float& amax : tensor.history)
      amax = static_cast<float>(std::clamp<double>(amax * factor, FLT_TRUE_MIN, FLT_MAX));
  }
}

}  // namespace detail
}  // namespace mpx
