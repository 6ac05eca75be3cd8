#include "state/residuals.hpp"

#include <xxhash.h>

#include "comm/request.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx::detail {

PartResiduals::PartResiduals(const ErrorFeedback& feedback, const Communicator& comm,
                             std::span<const Parameter> parameters, const Shard& shard,
                             const Device& device)
    : feedback_(feedback), device_(device), starts_(1) {
  // A checkpoint matches parameters by name, and so takes them in another order.
  for (const Parameter& parameter : parameters)
    shape_.add(XXH3_64bits(parameter.name.data(), parameter.name.size()));
  for (const Part& part : shard.parts()) {
    const std::size_t count = keeps_residuals(comm, part.owner) ? part.count : 0;
    starts_.push_back(starts_.back() + count);
    for (const std::size_t value : {part.parameter, part.first, count}) shape_.add(value);
  }
  check();
}

void PartResiduals::undo(Stream stream) {
  for (const std::size_t part : changed_)
    state().restore(starts_[part], starts_[part + 1] - starts_[part], stream);
  changed_.clear();
  kernels_on(device_).flush();
}

}  // namespace mpx::detail
