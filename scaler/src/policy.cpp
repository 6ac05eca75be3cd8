#include "mpx/policy.hpp"

#include <array>
#include <utility>

#include "reduce/arguments.hpp"
#include "reduce/names.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx {
namespace {

using enum DType;

constexpr std::array<detail::Names, 6> kNames = {{{"fp32", "O0 float32"},
                                                  {"fp16", "O2 O3 float16"},
                                                  {"bf16", "bfloat16"},
                                                  {"mixed_fp16", "O1 mixed_float16"},
                                                  {"mixed_bf16", "mixed_bfloat16"},
                                                  {"fp8"}}};

struct Types {
  DType parameter;
  DType compute;
  DType gradient;
  ScalerMode scaler_mode;
};

// In the order of kNames. fp8 tensors have scales of their own, so they need no loss scale.
constexpr std::array<Types, kNames.size()> kTypes = {{{fp32, fp32, fp32, ScalerMode::off},
                                                      {fp16, fp16, fp16, ScalerMode::dynamic},
                                                      {bf16, bf16, bf16, ScalerMode::off},
                                                      {fp32, fp16, fp16, ScalerMode::dynamic},
                                                      {fp32, bf16, bf16, ScalerMode::off},
                                                      {bf16, e4m3fn, e5m2, ScalerMode::off}}};

constexpr std::array<detail::Names, 3> kComputeOperations = {
    {{"matmul", "mm bmm mv addmm addbmm baddbmm gemm einsum"},
     {"linear", "dense"},
     {"convolution",
      "conv conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"}}};

PrecisionPolicy& innermost() {
  thread_local PrecisionPolicy policy;
  return policy;
}

}  // namespace

DType PrecisionPolicy::dtype_for(std::string_view operation) const {
  const std::string wanted = detail::fold_name(operation);
  for (const auto& [other, dtype] : overrides) {
    if (detail::fold_name(other) == wanted) return dtype;
  }
  const std::size_t kind = detail::find_name(kComputeOperations, operation);
  if (kind == kComputeOperations.size()) return fp32;
  // An override of `convolution` covers `conv2d`.
  const std::string_view family = kComputeOperations[kind].canonical;
  return family == wanted ? compute : dtype_for(family);
}

Result PrecisionPolicy::cast(std::string_view operation, ConstBufferList inputs, BufferList outputs,
                             const LocalOptions& options) const {
  detail::Place place(options.stream);
  detail::check_pairs(inputs, outputs, place);
  const DType dtype = dtype_for(operation);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].dtype == dtype) continue;
    detail::reject("output " + std::to_string(i) + " is " +
                   std::string(to_string(outputs[i].dtype)) + ", but policy " + name + " runs " +
                   std::string(operation) + " in " + std::string(to_string(dtype)));
  }
  detail::LocalCall call(place, options.status);
  for (std::size_t i = 0; i < outputs.size(); ++i)
    detail::convert_pair(call, inputs[i], outputs[i], options.stream);
  return call.finish();
}

PrecisionPolicy parse_policy(std::string_view name) {
  const std::size_t index = detail::parse_name(kNames, "policy", name);
  const Types& types = kTypes[index];
  return {.name = std::string(kNames[index].canonical),
          .parameter = types.parameter,
          .compute = types.compute,
          .gradient = types.gradient,
          .scaler_mode = types.scaler_mode};
}

PrecisionPolicy recommended_policy(int major, int minor) {
  const std::pair capability(major, minor);
  if (capability >= std::pair(8, 9)) return parse_policy("fp8");
  return parse_policy(major >= 8 ? "mixed_bf16" : major >= 7 ? "mixed_fp16" : "fp32");
}

PrecisionPolicy current_policy() { return innermost(); }

PolicyScope::PolicyScope(PrecisionPolicy policy)
    : outer_(std::exchange(innermost(), std::move(policy))) {}

PolicyScope::~PolicyScope() { innermost() = std::move(outer_); }

}  // namespace mpx
