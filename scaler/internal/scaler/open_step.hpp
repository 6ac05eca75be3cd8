#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "mpx/buffer.hpp"

namespace mpx::detail {

// What this rank has found and done in the scaler's step that is under way.
class OpenStep {
 public:
  void record(bool flag) {
    checked = true;
    found_inf = found_inf || flag;
  }

  // These take checked buffers. The second throws an Error if any of the bytes have been noted.
  void note_unscaled(const ConstBuffer& gradient);
  void check_still_scaled(const ConstBuffer& gradient) const;

  bool checked = false;
  bool found_inf = false;
  std::optional<float> grad_norm;
  std::set<double> optimizers;  // The ids of those that have finished a step.

 private:
  std::map<std::uintptr_t, std::uintptr_t> unscaled_;  // From end to start. None overlap.
};

}  // namespace mpx::detail
