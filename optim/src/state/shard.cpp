#include "state/shard.hpp"

#include <numeric>

#include "reduce/runtime/place.hpp"

namespace mpx::detail {

Buffer slice(const Buffer& buffer, std::size_t first, std::size_t count) {
  return {static_cast<std::byte*>(buffer.data) + first * width(buffer.dtype), count, buffer.dtype,
          buffer.memory};
}

ConstBuffer slice(const ConstBuffer& buffer, std::size_t first, std::size_t count) {
  return {static_cast<const std::byte*>(buffer.data) + first * width(buffer.dtype), count,
          buffer.dtype, buffer.memory, buffer.multiplier};
}

Holding Holding::slice(std::size_t first, std::size_t length) const {
  Holding part = {length,
                  detail::slice(weights, first, length),
                  master + first * master_width(),
                  detail::slice(gradients(), first, length).data,
                  {},
                  moment_count,
                  format,
                  gradient_type,
                  has_remainder};
  for (std::size_t i = 0; i < moment_count; ++i) part.moments[i] = moments[i].from(first);
  return part;
}

std::byte* Shard::Region::take(std::size_t bytes, std::size_t alignment) {
  if (bytes == 0) return nullptr;
  const std::size_t start = (used + alignment - 1) / alignment * alignment;
  used = start + bytes;
  return memory ? memory.get() + start : nullptr;
}

void Shard::Region::allocate(const Device& device) {
  if (used != 0) memory = kernels_on(device).allocate(used);
  used = 0;
}

Shard::Shard(std::span<const Parameter> parameters, const AdamWOptions& options,
             std::span<const Part> parts, int rank, const Device& device)
    : rank_(rank), parts_(parts.begin(), parts.end()), first_part_(parameters.size() + 1) {
  holding_of_.reserve(parts_.size());
  std::size_t held = 0;
  for (const Part& part : parts_) {
    ++first_part_[part.parameter + 1];
    holding_of_.push_back(part.owner == rank ? held++ : 0);
  }
  std::partial_sum(first_part_.begin(), first_part_.end(), first_part_.begin());
  holdings_.resize(held);

  lay_out(parameters, options);
  gradients_.allocate(device);
  masters_.allocate(device);
  for (Region& region : codes_) region.allocate(device);
  for (Region& region : scales_) region.allocate(device);
  lay_out(parameters, options);
}

void Shard::lay_out(std::span<const Parameter> parameters, const AdamWOptions& options) {
  auto holding = holdings_.begin();
  for (const Part& part : parts_) {
    if (part.owner != rank_) continue;
    const Parameter& parameter = parameters[part.parameter];
    holding->format = parameter.state.value_or(options.state);
    const MomentFormats moments(parameter, options);
    holding->count = part.count;
    holding->weights = slice(parameter.value, part.first, part.count);
    holding->has_remainder = keeps_remainder(parameter, options);
    holding->master = parameter.value.dtype == DType::fp32
                          ? static_cast<std::byte*>(holding->weights.data)
                          : masters_.take(part.count * holding->master_width(), 64);
    holding->gradient_type = options.grad_shard;
    holding->gradient = gradients_.take(part.count * width(options.grad_shard), 64);
    holding->moment_count = moments.count;
    for (std::size_t i = 0; i < moments.count; ++i) {
      const BlockFormat& format = moments.formats[i];
      holding->moments[i] = {format, codes_[i].take(part.count * width(format.dtype), 16),
                             scales_[i].take(scale_bytes(format, part.count), scale_width(format))};
    }
    ++holding;
  }
}

AdamWMemory Shard::memory() const {
  AdamWMemory memory{.master = masters_.used,
                     .gradients = gradients_.used,
                     .bookkeeping = bytes_of(parts_) + bytes_of(first_part_) +
                                    bytes_of(holding_of_) + bytes_of(holdings_)};
  for (std::size_t i = 0; i < codes_.size(); ++i)
    memory.moments += codes_[i].used + scales_[i].used;
  return memory;
}

}  // namespace mpx::detail
