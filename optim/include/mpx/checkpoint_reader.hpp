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

/// A tensor of the model, as an export has it.
struct StoredWeights {
  std::string name;
  std::string type;  ///< As safetensors names it, such as `BF16`.
  std::vector<std::size_t> shape = {};
  std::size_t bytes = 0;
};

/// It verifies all that it reads, and holds at most 64 MiB of tensors at a time. Its calls throw an
/// Error with the code `file` or `format`.
class MPX_EXPORT CheckpointReader {
 public:
  /// With `masters`, trained weights are given in fp32, and not rounded to their own type.
  explicit CheckpointReader(const std::filesystem::path& directory, bool masters = false);
  ~CheckpointReader();

  /// The model's state dict if the checkpoint has it, and otherwise the optimizer's parameters.
  [[nodiscard]] std::span<const StoredWeights> weights() const;
  /// Gives `take` the bytes of one of those, piece after piece, with the last axis the fastest.
  void read(std::size_t index, const std::function<void(std::span<const std::byte>)>& take);

  /// What the checkpoint holds, for people to read.
  [[nodiscard]] std::string summary() const;
  /// Checks every byte of every file, and returns how many there are.
  std::size_t verify();
  /// Writes weights() as a safetensors file, which must not exist. It appears whole or not at all.
  void export_to(const std::filesystem::path& file);

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace mpx
