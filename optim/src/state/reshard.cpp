#include "state/reshard.hpp"

#include <algorithm>

namespace mpx::detail {
namespace {

// Moves one array of a parameter's state to its new owners. at(holding) is its address in a part,
// and bytes(count) is the size of `count` elements. `whole` has room for the entire array.
template <class At, class Bytes>
void move_array(Optimizer& optimizer, const Shard& to, std::size_t parameter, std::byte* whole,
                const At& at, const Bytes& bytes) {
  Kernels& kernels = optimizer.kernels();
  optimizer.call.clear();
  for (const Part& part : optimizer.shard.parts_of(parameter)) {
    const Buffer place = {whole + bytes(part.first), bytes(part.count), DType::uint8,
                          optimizer.device.memory()};
    const Holding* const held = optimizer.shard.holding(part);
    optimizer.call.add(held != nullptr
                           ? ConstBuffer{at(*held), place.count, place.dtype, place.memory}
                           : slice(place, 0, 0),
                       place, {part.owner});
  }
  optimizer.call.submit(optimizer.comm, {.collective = Collective::allgather}).wait();
  for (const Part& part : to.parts_of(parameter)) {
    if (const Holding* const held = to.holding(part))
      kernels.copy(at(*held), whole + bytes(part.first), bytes(part.count), {});
  }
  kernels.wait({});
}

}  // namespace

void reshard(std::string_view what, Optimizer& optimizer, std::span<const Part> parts) {
  if (std::ranges::equal(parts, optimizer.shard.parts())) return;
  const AdamWOptions& options = optimizer.options;
  Shard shard;
  std::shared_ptr<std::byte> whole;
  const Fault fault = attempt([&] {
    shard = Shard(optimizer.parameters, options, parts, optimizer.comm.rank(), optimizer.device);
    std::size_t largest = 0;
    for (const Parameter& parameter : optimizer.parameters)
      largest = std::max(largest, parameter.value.count);
    whole = optimizer.kernels().allocate(largest * sizeof(float));
  });
  agree(optimizer.comm, {what, fault});
  optimizer.kernels().wait_for_all();

  for (std::size_t index = 0; index < optimizer.parameters.size(); ++index) {
    const Parameter& parameter = optimizer.parameters[index];
    const auto move = [&](const auto& at, const auto& bytes) {
      if (bytes(parameter.value.count) != 0)
        move_array(optimizer, shard, index, whole.get(), at, bytes);
    };
    if (parameter.value.dtype != DType::fp32) {
      const std::size_t size = keeps_remainder(parameter, options) ? 2 : sizeof(float);
      move([](const Holding& held) { return held.master; },
           [&](std::size_t count) { return count * size; });
    }
    const MomentFormats moments(parameter, options);
    for (std::size_t i = 0; i < moments.count; ++i) {
      const BlockFormat& format = moments.formats[i];
      move([&](const Holding& held) { return held.moments[i].codes; },
           [&](std::size_t count) { return count * width(format.dtype); });
      move([&](const Holding& held) { return held.moments[i].scales; },
           [&](std::size_t count) { return scale_bytes(format, count); });
    }
  }
  optimizer.shard = std::move(shard);
}

}  // namespace mpx::detail
