#pragma once

#include <span>
#include <vector>

#include "checkpoint/shard_file.hpp"
#include "state/optimizer.hpp"

namespace mpx::detail {

// This rank's share of bringing a checkpoint into an optimizer. Nothing here is collective.
class Restorer {
 public:
  // Throws an Error unless the checkpoint is of these parameters and buffers.
  Restorer(const Path& directory, const Manifest& manifest, Optimizer& optimizer,
           std::span<const NamedBuffer> buffers);

  // Reads all that restore() will, and changes nothing. Between them, the ranks verify every byte.
  void verify();

  // Afterwards only the weights of other ranks' parts are still to be gathered.
  void restore();

 private:
  void match_parameters();
  void match_buffers();

  void read_all(const Shard& shard, bool keep);
  void read_masters(const Part& part, const Holding& held, bool keep);
  void copy_moment(const Part& part, std::size_t moment, const Quantized& to, bool keep);
  void convert_moment(const Part& part, std::size_t moment, const Holding& to, bool keep);
  void read_blocks(const Part& stored, std::size_t moment, std::size_t first, std::size_t count,
                   const Quantized& to, Kernels& kernels);

  const Manifest& manifest_;
  Optimizer& optimizer_;
  std::span<const NamedBuffer> buffers_;
  ShardReader reader_;
  AdamWOptions options_;
  std::vector<const StoredParameter*> sources_;            // By the optimizer's parameter.
  std::vector<std::optional<std::size_t>> buffer_shards_;  // By the trainer's buffer.
  // If amsgrad changes which state is kept. Its pages are not touched until the old ones are freed.
  std::optional<Shard> new_shard_;
  // For a conversion.
  std::vector<float> values_;
  std::array<std::vector<float>, 3> codes_;
  std::array<std::vector<float>, 3> scales_;
};

// The shard that holds this rank's copy of a buffer, if any does.
std::optional<std::size_t> shard_of(const StoredBuffer& buffer, const Communicator& comm);

}  // namespace mpx::detail
