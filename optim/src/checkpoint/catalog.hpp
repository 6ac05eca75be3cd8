// Which tensors of a model a checkpoint has, and where their elements are.
#pragma once

#include "checkpoint/shard_file.hpp"
#include "mpx/checkpoint_reader.hpp"

namespace mpx::detail {

// One of the two pointers is set, and points into the manifest.
struct WeightSource {
  const StoredParameter* parameter = nullptr;
  const StoredBuffer* buffer = nullptr;
  DType dtype = DType::fp32;  // The type that a parameter's masters are rounded to.
  // The axes from slowest to fastest in memory. Empty if the parameter is stored in row-major
  // order.
  std::vector<std::size_t> axes = {};
};

struct Catalog {
  std::vector<StoredWeights> weights;
  std::vector<WeightSource> sources;
};

// From the buffer `mpx model`, or without one from the parameters.
Catalog catalog_of(const Manifest& manifest, ShardReader& reader, bool masters);

}  // namespace mpx::detail
