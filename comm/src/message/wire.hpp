// What a lossy wire adds to a call: its format, its factors and the places of its residuals.
#pragma once

#include <vector>

#include "comm/request.hpp"
#include "reduce/kernels.hpp"

namespace mpx::detail {

class Call;
class Topology;

// The blocks of a wire with 8-bit codes, or else only the dtype of its elements.
BlockFormat format_of(Wire wire);

class WirePlan {
 public:
  // For a call whose segments are in place. Throws an Error if the wire does not suit it.
  void assign(const Call& call);
  // Gives each residual its place. Throws an Error if the feedback is of another call.
  void fit_feedback(const Call& call, const Topology& topology, const Device& device);

  // The residuals from an owner's `passed`-th element on: those that a proxy keeps, and the owner's
  // own.
  [[nodiscard]] Residuals proxy_residuals(int owner, std::size_t passed) const;
  [[nodiscard]] Residuals owner_residuals(std::size_t passed) const;

  BlockFormat format;
  // The call's factor is their product. Results travel before `late`, a power of two, so that they
  // are as large as the inputs, and a loss scale protects them on an fp16 wire too.
  float early = 1;
  float late = 1;

 private:
  Residuals proxy_;
  Residuals owner_;
  std::vector<std::size_t> starts_;  // By owner, among the proxy's.
};

}  // namespace mpx::detail
