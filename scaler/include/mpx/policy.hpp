// Precision policies: which types a model's numbers have. Nothing here is collective.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "mpx/buffer.hpp"
#include "mpx/export.hpp"
#include "mpx/loss_scaler.hpp"
#include "mpx/result.hpp"

namespace mpx {

/// The types of a model's parameters, computations and gradients. The default is `mixed_bf16`. Any
/// field may be changed.
struct MPX_EXPORT PrecisionPolicy {
  std::string name = "mixed_bf16";
  DType parameter = DType::fp32;
  DType compute = DType::bf16;
  DType gradient = DType::bf16;
  DType accum = DType::fp32;
  ScalerMode scaler_mode = ScalerMode::off;
  /// Types for operations, by name. They take precedence in dtype_for().
  std::map<std::string, DType, std::less<>> overrides = {};

  /// Returns the type that an operation runs in. That is the compute type for matrix products,
  /// linear layers and convolutions, under their usual names, and fp32 for all else: softmax,
  /// norms, losses and unknown names. Letter case, `-` and `_` are ignored.
  [[nodiscard]] DType dtype_for(std::string_view operation) const;

  /// Rounds each input to its output, which must have the type dtype_for(operation). It flags inf,
  /// NaN and overflow. If any pair is invalid, it throws and writes nothing.
  Result cast(std::string_view operation, ConstBufferList inputs, BufferList outputs,
              const LocalOptions& options = {}) const;
};

/// Returns the policy with this name, or throws an Error that lists the valid ones. They are
/// `fp32`, `fp16`, `bf16`, `mixed_fp16`, `mixed_bf16`, `fp8`, and Apex's `O0` to `O3`.
MPX_EXPORT PrecisionPolicy parse_policy(std::string_view name);

/// Returns the policy for a CUDA device of this compute capability. For a CPU pass 0, 0, which
/// gives `fp32`.
MPX_EXPORT PrecisionPolicy recommended_policy(int major, int minor);

/// The policy of this thread's innermost PolicyScope, or the default.
MPX_EXPORT PrecisionPolicy current_policy();

/// Makes a policy current on this thread, for its lifetime. Scopes nest.
class MPX_EXPORT PolicyScope {
 public:
  explicit PolicyScope(PrecisionPolicy policy);
  PolicyScope(const PolicyScope&) = delete;
  PolicyScope& operator=(const PolicyScope&) = delete;
  ~PolicyScope();

 private:
  PrecisionPolicy outer_;
};

}  // namespace mpx
