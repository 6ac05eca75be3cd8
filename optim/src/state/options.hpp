// What an optimizer's options and parameters mean, and which are valid.
#pragma once

#include <array>
#include <span>

#include "comm/agreement.hpp"
#include "kernels/coefficients.hpp"
#include "mpx/adamw_options.hpp"
#include "mpx/blocks.hpp"

namespace mpx::detail {

class Place;

// Calls visit(name, field...) for each of those fields of the objects. The names are stored.
template <class Visit, class... Objects>
void for_each_hyperparameter(const Visit& visit, Objects&... objects) {
  visit("lr", objects.lr...);
  visit("beta1", objects.beta1...);
  visit("beta2", objects.beta2...);
  visit("eps", objects.eps...);
  visit("weight_decay", objects.weight_decay...);
  visit("amsgrad", objects.amsgrad...);
  visit("maximize", objects.maximize...);
}

// These throw an Error for what is invalid, such as a group that the options do not have.
Hyperparameters hyperparameters(const AdamWOptions& options, std::string_view group);
void check_options(const AdamWOptions& options);
void check_parameters(std::span<const Parameter> parameters, const AdamWOptions& options,
                      Place& place);
void check_gradient(const Parameter& parameter, Place& place);

// "parameter 'its name'"
std::string title(std::string_view parameter);
// "[4, 6]"
std::string shape_text(std::span<const std::size_t> shape);

void describe(Fingerprint& fingerprint, const AdamWOptions& options);
void describe(Fingerprint& fingerprint, std::span<const Parameter> parameters,
              const AdamWOptions& options);

inline constexpr std::size_t kFirst = 0;
inline constexpr std::size_t kSecond = 1;
inline constexpr std::size_t kMaximum = 2;  // Of the second moment.

// How one parameter's moments are stored. Checkpoints rely on this mapping.
struct MomentFormats {
  MomentFormats(StateFormat state, std::size_t block_size, bool amsgrad);
  MomentFormats(const Parameter& parameter, const AdamWOptions& options)
      : MomentFormats(parameter.state.value_or(options.state), options.block_size,
                      hyperparameters(options, parameter.group).amsgrad) {}

  std::array<BlockFormat, 3> formats;
  std::size_t count;
};

}  // namespace mpx::detail
