// An Fp8Scaler's state, and the rules by which it changes. Nothing here communicates.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/agreement.hpp"
#include "mpx/fp8_scaler.hpp"

namespace mpx::detail {

class DeviceAmaxes;

// Throws an Error unless all are valid.
void check_options(const Fp8Options& options);

// An amax's bits as an integer, which sorts as the magnitude does, with NaN largest. No amax is
// kUnseen.
inline constexpr std::int32_t kUnseen = -1;
std::int32_t rank_of(std::optional<float> amax);

struct Fp8Tensor {
  TensorRole role = TensorRole::forward;
  std::vector<float> history = {};  // Oldest first. All are finite and above zero.
  // What follows is this rank's own, and is not saved.
  bool shared = false;             // Whether all ranks know the tensor.
  std::optional<float> amax = {};  // Since the last update.

  void observe(float seen);
};

struct Fp8State {
  Fp8Options options = {};
  std::map<std::string, Fp8Tensor, std::less<>> tensors = {};
  std::shared_ptr<DeviceAmaxes> on_device = {};  // Amaxes not yet fetched from the GPU.

  [[nodiscard]] DType dtype(TensorRole role) const;
  [[nodiscard]] float scale(const Fp8Tensor& tensor) const;
  // Whether this rank has anything for the next update.
  [[nodiscard]] bool has_news() const;
  void describe(Fingerprint& fingerprint) const;

  void add_to_history(Fp8Tensor& tensor, float amax) const;
  // Multiplies the histories of all gradients.
  void scale_gradients(double factor);
};

}  // namespace mpx::detail
