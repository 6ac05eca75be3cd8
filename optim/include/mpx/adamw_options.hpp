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

/// How the two moments are stored. All but fp32 are rounded stochastically. With amsgrad, the 8-bit
/// formats keep the second moment and its maximum in bf16, and adaptive8 the first too.
enum class StateFormat : std::uint8_t {
  fp32 = 0,
  bf16 = 1,
  fp16 = 2,   ///< In blocks with an amax scale, as are the next two.
  fp8 = 3,    ///< e4m3fn for the first moment, and e5m2 for the second.
  hif8 = 4,   ///< The amax maps to 15 in the first moment, and to 224 in the second.
  mxfp8 = 5,  ///< As fp8, in MX blocks.
  /// The size of fp8, but each block fits its codes to its values, so no weight stalls beside a
  /// far larger gradient. Prefer it.
  adaptive8 = 6,
};

/// What is kept of bf16 weights' fp32 values. fp16 weights always have the whole master.
enum class MasterFormat : std::uint8_t {
  fp32 = 0,
  remainder = 1,  ///< The 16 bits that the weight lacks.
};

MPX_EXPORT std::span<const StateFormat> all_state_formats();
MPX_EXPORT std::string_view to_string(StateFormat format);
/// Throws an Error that lists the names.
MPX_EXPORT StateFormat parse_state_format(std::string_view name);
MPX_EXPORT std::string_view to_string(MasterFormat format);
MPX_EXPORT MasterFormat parse_master_format(std::string_view name);

/// What a group of parameters does otherwise than AdamWOptions says.
struct ParamGroupOptions {
  std::optional<double> lr = {};
  std::optional<double> beta1 = {};
  std::optional<double> beta2 = {};
  std::optional<double> eps = {};
  std::optional<double> weight_decay = {};
  std::optional<bool> amsgrad = {};
  std::optional<bool> maximize = {};
};

/// All ranks must have the same. The first seven are those of torch.optim.AdamW.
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
  /// The form in which gradients travel to their owners. Weights always travel exactly.
  Wire wire = Wire::exact;

  StateFormat state = StateFormat::fp8;
  /// Elements that share an amax scale: a power of two from 32 to 4096.
  std::size_t block_size = 128;
  /// Of the stochastic rounding.
  std::uint64_t seed = 0;
  MasterFormat master = MasterFormat::fp32;
  /// The type in which a rank keeps its shard of the reduced gradients: fp32 or bf16.
  DType grad_shard = DType::fp32;
  /// Unless it is 0, one step in this many calls ShardedAdamW::compare_weights(), and
  /// is discarded if that throws. Such a step waits for a device, so no graph can capture a step.
  std::int64_t compare_every = 0;
};

/// A tensor to train. The optimizer keeps the views, so their memory must stay where it is. All but
/// the addresses and the gradient must be the same on all ranks.
struct Parameter {
  /// Unique, and in UTF-8. Checkpoints and the rounding noise know the parameter by it.
  std::string name;
  /// The weights, in fp32, bf16 or fp16.
  Buffer value;
  /// As many elements of any float type, the same type on all ranks, with a multiplier if need be.
  /// If its data is null, it is absent.
  ConstBuffer gradient = {};
  /// A key of AdamWOptions::groups, or empty.
  std::string group = {};
  /// In place of AdamWOptions::state.
  std::optional<StateFormat> state = {};
  /// False for a replica that another optimizer under the same scaler counts. It is still clipped.
  bool in_norm = true;
  /// Its extents, whose product is the count. A checkpoint records them, and is refused if it has
  /// others. If either side has no shape, only the counts are compared.
  std::optional<std::vector<std::size_t>> shape = {};
};

}  // namespace mpx
