#include "mpx/local_adamw.hpp"

#include <map>

#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "state/access.hpp"
#include "state/formats.hpp"
#include "state/values.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::size_t kAlignment = 16;
// A block's amax then always gets the largest code, by which decode_moment() finds it.
constexpr float kHeadroom = 1 + 0x1p-22F;

// A stored moment has its codes, and then their scales.
std::size_t scales_offset(const BlockFormat& format, std::size_t count) {
  return (count * width(format.dtype) + kAlignment - 1) / kAlignment * kAlignment;
}

std::size_t stored_bytes(const BlockFormat& format, std::size_t count) {
  return scales_offset(format, count) + scale_bytes(format, count);
}

BlockFormat moment_format(StateKind kind, const AdamWOptions& options) {
  check_options(options);
  const MomentFormats moments(options.state, options.block_size, options.amsgrad);
  if (kind == StateKind::master || moment_of(kind) >= moments.count)
    reject("that kind of state is not one of the moments that these options keep");
  return moments.formats[moment_of(kind)];
}

void check_array(const ConstBuffer& array, std::string_view role, DType dtype, std::size_t count,
                 Place& place) {
  check_buffer(array, role);
  place.add(array, role);
  if (array.dtype == dtype && array.count == count) return;
  reject(std::string(role) + " must be " + std::to_string(count) + " of " +
         std::string(to_string(dtype)) + ", but is " + std::to_string(array.count) + " of " +
         std::string(to_string(array.dtype)));
}

void check_own_array(const ConstBuffer& array, std::string_view role, DType dtype,
                     std::size_t count, Place& place) {
  check_array(array, role, dtype, count, place);
  if (reinterpret_cast<std::uintptr_t>(array.data) % kAlignment != 0)
    reject(std::string(role) + " is not aligned to 16 bytes");
}

Quantized moment_in(const ConstBuffer& stored, const BlockFormat& format, std::size_t count,
                    Place& place) {
  check_own_array(stored, "a moment", DType::uint8, stored_bytes(format, count), place);
  auto* const bytes = static_cast<std::byte*>(const_cast<void*>(stored.data));
  return {format, bytes, bytes + scales_offset(format, count)};
}

// Checks host arguments, and returns the moment `kind` along with the first and the second.
Moments moments_for(const ConstBuffer& values, const std::array<Buffer, 3>& stored, StateKind kind,
                    const AdamWOptions& options) {
  Place host({}, Device::cpu());
  check_array(values, "the values", DType::fp32, values.count, host);
  if (!is_one(values.multiplier)) reject("the values take no multiplier");
  Moments moments;
  for (const StateKind needed : {kind, StateKind::first_moment, StateKind::second_moment}) {
    const BlockFormat format = moment_format(needed, options);
    moments[moment_of(needed)] = moment_in(stored[moment_of(needed)], format, values.count, host);
  }
  return moments;
}

Holding holding_of(const AdamWTensor& tensor, const AdamWOptions& options,
                   const MomentFormats& moments, Place& place) {
  const auto& [value, gradient, master, stored, step, seed] = tensor;
  for (const DType dtype : {value.dtype, gradient.dtype}) {
    if (dtype != DType::fp32 && dtype != DType::bf16 && dtype != DType::fp16)
      reject("weights and gradients are fp32, bf16 or fp16, not " + std::string(to_string(dtype)));
  }
  if (!is_one(gradient.multiplier)) reject("the gradient takes no multiplier");
  check_range("the step", step, 1, kLargestCounter);
  check_array(value, "the value", value.dtype, value.count, place);
  check_array(gradient, "the gradient", gradient.dtype, value.count, place);
  const bool narrow = value.dtype != DType::fp32;
  if (narrow) check_own_array(master, "the master", DType::fp32, value.count, place);
  Holding holding = {.count = value.count,
                     .weights = value,
                     .master = static_cast<std::byte*>(narrow ? master.data : value.data),
                     .gradient = const_cast<void*>(gradient.data),
                     .moment_count = moments.count,
                     .format = options.state,
                     .gradient_type = gradient.dtype};
  for (std::size_t i = 0; i < moments.count; ++i)
    holding.moments[i] = moment_in(stored[i], moments.formats[i], value.count, place);
  return holding;
}

Updater& updater_on(const Device& device) {
  thread_local std::map<int, std::unique_ptr<Updater>> all;
  std::unique_ptr<Updater>& updater = all[device.index];
  if (!updater) updater = make_updater(device);
  return *updater;
}

}  // namespace
}  // namespace detail

std::size_t moment_bytes(std::size_t count, StateKind kind, const AdamWOptions& options) {
  return detail::stored_bytes(detail::moment_format(kind, options), count);
}

void adamw_update(std::span<const AdamWTensor> tensors, const AdamWOptions& options,
                  Stream stream) {
  const detail::StandardFloatMode mode;
  detail::check_options(options);
  const detail::MomentFormats moments(options.state, options.block_size, options.amsgrad);
  detail::Place place(stream);
  std::vector<detail::Holding> holdings(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    detail::about([&] { return "tensor " + std::to_string(i); },
                  [&] { holdings[i] = detail::holding_of(tensors[i], options, moments, place); });
  }
  place.reject_capture();

  detail::Updater& updater = detail::updater_on(place.device());
  const detail::Hyperparameters group = detail::hyperparameters(options, {});
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    detail::Coefficients coefficients = detail::coefficients_of(
        group, tensors[i].seed, tensors[i].step, /*clip=*/1, /*lr_factor=*/1);
    coefficients.headroom = detail::kHeadroom;
    if (holdings[i].count != 0) updater.update(holdings[i], coefficients, stream);
  }
  updater.flush();
}

void decode_moment(const std::array<Buffer, 3>& stored, StateKind kind, const AdamWOptions& options,
                   const Buffer& values) {
  const detail::StandardFloatMode mode;
  const detail::Moments moments = detail::moments_for(values, stored, kind, options);
  const std::span floats(static_cast<float*>(values.data), values.count);
  detail::load_moment(moments, detail::moment_of(kind), floats, detail::host_kernels());
  const detail::Quantized& own = moments[detail::moment_of(kind)];
  if (detail::scale_width(own.format) == sizeof(float) && !detail::is_adaptive(own.format.dtype))
    detail::restore_amaxes(own, floats);
}

void encode_moment(const ConstBuffer& values, StateKind kind, const AdamWOptions& options,
                   const std::array<Buffer, 3>& stored) {
  const detail::StandardFloatMode mode;
  const detail::Moments moments = detail::moments_for(values, stored, kind, options);
  const std::span floats(static_cast<const float*>(values.data), values.count);
  detail::check_moment(floats, kind);
  detail::store_moment(floats, detail::moment_of(kind), moments, detail::host_kernels());
}

}  // namespace mpx
