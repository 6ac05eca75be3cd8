// Delayed scaling for fp8 tensors: each is cast with a scale that comes from its earlier amaxes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/communicator.hpp"
#include "mpx/export.hpp"
#include "mpx/result.hpp"

namespace mpx {

namespace detail {
struct Fp8State;
struct ScalerAccess;
}  // namespace detail

enum class Fp8Recipe : std::uint8_t {
  e4m3 = 0,
  e5m2 = 1,
  hybrid = 2,  ///< e4m3fn in the forward pass, and e5m2 for gradients.
};

/// Which amax of a history sets the scale.
enum class AmaxRule : std::uint8_t { max = 0, most_recent = 1 };

enum class TensorRole : std::uint8_t { forward = 0, gradient = 1 };

MPX_EXPORT std::string_view to_string(Fp8Recipe recipe);
MPX_EXPORT std::string_view to_string(AmaxRule rule);
MPX_EXPORT std::string_view to_string(TensorRole role);

/// Parses a recipe's name. For an unknown name, each parser throws an Error that lists the valid
/// ones.
MPX_EXPORT Fp8Recipe parse_fp8_recipe(std::string_view name);
MPX_EXPORT AmaxRule parse_amax_rule(std::string_view name);
MPX_EXPORT TensorRole parse_tensor_role(std::string_view name);

struct Fp8Options {
  Fp8Recipe recipe = Fp8Recipe::hybrid;
  std::int64_t history_length = 16;
  AmaxRule amax_rule = AmaxRule::max;
  /// scale = the type's largest value / amax / 2^margin.
  std::int64_t margin = 0;
};

/// The fp8 scales of named tensors. A name and its role are fixed by their first use, which need
/// not be on every rank. A LossScaler owns one: it updates it every step, rescales the gradients'
/// histories when the loss scale changes, and saves it. One thread at a time may call it.
class MPX_EXPORT Fp8Scaler {
 public:
  /// Creates a scaler with no tensors. Collective. The ranks must agree on the options.
  explicit Fp8Scaler(const Communicator& comm, const Fp8Options& options = {});
  Fp8Scaler(Fp8Scaler&& other) noexcept;
  Fp8Scaler& operator=(Fp8Scaler&& other) noexcept;
  ~Fp8Scaler();

  [[nodiscard]] const Fp8Options& options() const;
  /// The type that the recipe gives to tensors of this role.
  [[nodiscard]] DType dtype(TensorRole role) const;

  // These three throw an Error for a name that has not been used.

  /// Returns a tensor's scale, which is 1 until it has a history. The scale and its inverse are
  /// always finite, normal numbers.
  [[nodiscard]] float scale(std::string_view name) const;
  /// Returns the multiplier that turns a tensor's fp8 values back into the original range.
  [[nodiscard]] float inverse_scale(std::string_view name) const;
  /// Returns a tensor's recent amaxes, oldest first.
  [[nodiscard]] std::vector<float> history(std::string_view name) const;

  /// Writes `input` times the tensor's scale to `output`, whose type is dtype(role), and records
  /// the amax in the same pass. Finite values saturate. Only inf and NaN raise the flag. On a
  /// device the amax stays there until update(), which waits for the casts.
  Result cast(std::string_view name, TensorRole role, const ConstBuffer& input,
              const Buffer& output, const LocalOptions& options = {});

  /// Records an amax that the caller's own kernel found. An amax of 0 only makes the name known.
  void observe(std::string_view name, TensorRole role, float amax);

  /// Sets each tensor's scale from its largest amax on any rank since the last update. Collective.
  /// A tensor that no rank has seen, or whose amax is zero, inf or NaN, keeps its scale and its
  /// history.
  void update();

 private:
  friend struct detail::ScalerAccess;
  Communicator comm_;
  std::unique_ptr<detail::Fp8State> state_;
};

}  // namespace mpx
