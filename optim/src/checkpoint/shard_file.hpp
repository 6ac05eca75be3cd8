// One rank's file of a checkpoint: which tensors it has, and writing and reading them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "mpx/blocks.hpp"
#include "optim/file.hpp"
#include "optim/safetensors.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx::detail {

struct Tensor {
  std::string name;
  std::string_view type;
  std::size_t count = 0;

  [[nodiscard]] std::size_t bytes() const { return count * tensor_width(type); }
};

Tensor master_tensor(std::string_view parameter, const Part& part);
Tensor codes_tensor(std::string_view parameter, const Part& part, std::size_t moment,
                    const BlockFormat& format);
// For a format that has scales.
Tensor scales_tensor(std::string_view parameter, const Part& part, std::size_t moment,
                     const BlockFormat& format);
Tensor buffer_tensor(std::string_view name, DType dtype, std::size_t count);

// Throws an Error unless the trainer's list is valid. Each buffer is on the host or on `device`.
void check_buffers(std::span<const NamedBuffer> buffers, const Device& device);

// The kernels that reach a checked buffer.
inline Kernels& kernels_of(const Buffer& buffer, const Device& device) {
  return kernels_on(buffer.memory == Memory::host ? Device::cpu() : device);
}

// Fills a piece of host memory with the bytes from an offset on.
using ByteSource = std::function<void(std::size_t offset, std::span<std::byte> piece)>;
ByteSource bytes_at(const void* data, Kernels& kernels = host_kernels());

// Calls visit(piece) for consecutive pieces of kPieceBytes, the unit that has a checksum.
void for_each_piece(const ByteSource& source, std::size_t bytes,
                    const std::function<void(std::span<const std::byte>)>& visit);

struct TensorData {
  Tensor tensor;
  ByteSource source;
};

// The file is durable when this returns.
StoredShard write_shard(const Path& path, std::vector<TensorData> tensors, int rank, int ranks);

// Reads from the shards of a manifest, and verifies all that it reads. It throws an Error that
// names the file. Files stay open, up to a limit, so that a save which removes them does no harm.
class ShardReader {
 public:
  ShardReader(Path directory, std::span<const StoredShard> shards);

  // Checks the file's size and its header.
  void open(std::size_t shard);

  // `count` elements of a tensor from `first` on. If `to` is null, they are only verified.
  void read(std::size_t shard, const Tensor& tensor, std::size_t first, std::size_t count, void* to,
            Kernels& kernels = host_kernels());
  // Reads a parameter's masters, from element `begin` on.
  void read_masters(const StoredParameter& parameter, std::size_t begin, std::span<float> to);

 private:
  static constexpr std::size_t kMostOpen = 64;

  Path directory_;
  std::span<const StoredShard> shards_;
  std::vector<std::optional<TensorTable>> tables_;
  std::map<std::size_t, File> files_;
  std::vector<std::byte> piece_;
};

}  // namespace mpx::detail
