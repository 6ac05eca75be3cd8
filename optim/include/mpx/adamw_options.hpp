#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/export.hpp"
#include "mpx/options.hpp"

namespace mpx {

/// How the two moments are stored. All formats but fp32 are rounded stochastically. With amsgrad,
/// the 8-bit formats keep the second moment and its maximum in bf16, and adaptive8 keeps all three
/// in bf16.
enum class StateFormat : std::uint8_t {
  fp32 = 0,
  bf16 = 1,
  fp16 = 2,   ///< In blocks with an amax scale, as are the next two.
  fp8 = 3,    ///< e4m3fn for the first moment, and e5m2 for the second.
  hif8 = 4,   ///< The amax maps to 15 in the first moment, and to 224 in the second.
  mxfp8 = 5,  ///< As fp8, in MX blocks.
  /// The size of fp8, but each block spreads its codes over the range of its values, so a weight
  /// does not stall when a neighbour has a far larger gradient. The recommended 8-bit format.
  adaptive8 = 6,
};

/// How the fp32 master copy of bf16 weights is stored. fp16 weights always have a full fp32 copy.
enum class MasterFormat : std::uint8_t {
  fp32 = 0,
  remainder = 1,  ///< Only the 16 bits that the bf16 weight lacks.
};

MPX_EXPORT std::span<const StateFormat> all_state_formats();
MPX_EXPORT std::string_view to_string(StateFormat format);
/// For an unknown name, it throws an Error that lists the valid ones.
MPX_EXPORT StateFormat parse_state_format(std::string_view name);
MPX_EXPORT std::string_view to_string(MasterFormat format);
MPX_EXPORT MasterFormat parse_master_format(std::string_view name);

/// A parameter group's overrides of AdamWOptions.
struct ParamGroupOptions {
  std::optional<double> lr = {};
  std::optional<double> beta1 = {};
  std::optional<double> beta2 = {};
  std::optional<double> eps = {};
  std::optional<double> weight_decay = {};
  std::optional<bool> amsgrad = {};
  std::optional<bool> maximize = {};
};

/// All ranks must have the same options. `lr` through `maximize` are as in torch.optim.AdamW.
struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool amsgrad = false;
  bool maximize = false;
  std::map<std::string, ParamGroupOptions, std::less<>> groups = {};

  /// If it is set, the gradients are clipped to this norm.
  std::optional<double> max_grad_norm = {};
  /// The p of that p-norm: any number above 0, or infinity.
  double norm_type = 2;
  /// The type that the ranks' gradients are summed in.
  DType accum = DType::fp32;
  /// The format in which gradients are sent to their owners. Weights are always sent exactly.
  Wire wire = Wire::exact;

  StateFormat state = StateFormat::fp8;
  /// The number of elements that share an amax scale: a power of two from 32 to 4096.
  std::size_t block_size = 128;
  /// The seed of the stochastic rounding.
  std::uint64_t seed = 0;
  MasterFormat master = MasterFormat::fp32;
  /// The type in which a rank keeps its shard of the reduced gradients: fp32 or bf16.
  DType grad_shard = DType::fp32;
  /// If it is not 0, ShardedAdamW::compare_weights() runs once in this many steps, and the step is
  /// discarded if it throws. The check waits for the device, so a CUDA graph can then capture no
  /// step.
  std::int64_t compare_every = 0;
};

/// A tensor to train. The optimizer keeps these views, so their memory must not move. Everything
/// but the addresses and the gradient must be the same on all ranks.
struct Parameter {
  /// Unique, and in UTF-8. It identifies the parameter in checkpoints, and seeds its rounding
  /// noise.
  std::string name;
  /// The weights, in fp32, bf16 or fp16.
  Buffer value;
  /// As many elements as `value`, of any float type that is the same on all ranks. It may have a
  /// multiplier. Null data means that there is no gradient.
  ConstBuffer gradient = {};
  /// A key of AdamWOptions::groups, or empty.
  std::string group = {};
  /// Overrides AdamWOptions::state.
  std::optional<StateFormat> state = {};
  /// Whether the gradient counts towards the norm. Set it to false for a replica that another
  /// optimizer with the same scaler already counts. The gradient is still clipped.
  bool in_norm = true;
  /// The extents, whose product must be `value.count`. A checkpoint records them, and loading fails
  /// if they differ. If either side has no shape, only the counts are compared.
  std::optional<std::vector<std::size_t>> shape = {};
};

}  // namespace mpx
