// Reading a checkpoint in one process, with no communicator and no model.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "mpx/export.hpp"

namespace mpx {

/// One tensor of the model, with the type and the shape that it is exported in.
struct StoredWeights {
  std::string name;
  std::string type;  ///< As safetensors names it, such as `BF16`.
  std::vector<std::size_t> shape = {};
  std::size_t bytes = 0;
};

/// Reads the weights of a checkpoint. It verifies everything that it reads, and holds at most 64
/// MiB of tensor data at a time. A missing or damaged file is an Error with the code `file` or
/// `format`.
class MPX_EXPORT CheckpointReader {
 public:
  /// With `masters`, trained weights are returned in fp32 instead of rounded to their own type.
  explicit CheckpointReader(const std::filesystem::path& directory, bool masters = false);
  ~CheckpointReader();

  /// The model's state dict if the checkpoint has it, and otherwise the optimizer's parameters.
  [[nodiscard]] std::span<const StoredWeights> weights() const;
  /// Passes the bytes of `weights()[index]` to `take`, in consecutive pieces and in row-major
  /// order.
  void read(std::size_t index, const std::function<void(std::span<const std::byte>)>& take);

  /// A human-readable description of the checkpoint.
  [[nodiscard]] std::string summary() const;
  /// Checks every byte of every file, and returns the total size of the shard files in bytes.
  std::size_t verify();
  /// Writes weights() atomically to a safetensors file, which must not exist yet.
  void export_to(const std::filesystem::path& file);

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace mpx
