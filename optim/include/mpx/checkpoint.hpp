// Saves and loads an optimizer, its weights, a scaler and the caller's own state together. A
// checkpoint is a directory that all ranks must see. Its format is the same for host and device
// memory. A save or a load synchronizes the whole device.
//
// The calls are collective, over the scaler's ranks if there is a scaler. If the scaler spans
// several optimizers, each needs its own directory. Every rank gets the same Error: `file` if a
// file cannot be read or written, `format` if one is damaged, is not mpx's or has a newer format,
// and `mismatch` if the checkpoint has different parameters.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "mpx/adamw.hpp"
#include "mpx/export.hpp"
#include "mpx/loss_scaler.hpp"

namespace mpx {

/// The caller's own state, such as its position in the data. It is on the host or on the
/// communicator's device.
struct NamedBuffer {
  std::string name;
  Buffer buffer;
  /// Whether each rank has its own contents, of any count. If not, all must hold the same bytes.
  bool per_rank = false;
};

/// What a checkpoint contains.
struct CheckpointInfo {
  /// A saved NamedBuffer.
  struct Entry {
    std::string name;
    DType dtype = DType::uint8;
    bool per_rank = false;
    /// False for a per-rank buffer that was saved by a different number of ranks.
    bool loadable = true;
    /// The number of elements for this rank, if it is loadable.
    std::size_t count = 0;
  };

  int format_version = 0;
  /// The number of ranks that saved it.
  int ranks = 0;
  bool has_scaler = false;
  std::vector<Entry> buffers = {};
  /// The parameters' names.
  std::vector<std::string> parameters = {};
  /// A unique identifier of this save.
  std::string id = {};
};

/// Atomically replaces the checkpoint in `directory`, which is created if necessary. After a crash,
/// a kill or a full disk at any moment, the directory holds either the old or the new checkpoint in
/// full, so the disk needs room for both. Files that mpx did not write are left alone.
///
/// This also holds if other jobs save to the same directory, from any client of a shared file
/// system. A save fails if one that began later completes first. It fails with `mismatch` if the
/// ranks' weights differ.
MPX_EXPORT void save_checkpoint(const std::filesystem::path& directory,
                                const ShardedAdamW& optimizer, const LossScaler& scaler,
                                const std::vector<NamedBuffer>& buffers = {});
MPX_EXPORT void save_checkpoint(const std::filesystem::path& directory,
                                const ShardedAdamW& optimizer,
                                const std::vector<NamedBuffer>& buffers = {});

/// Restores the weights, the moments, the step counts, the options, the scaler and the listed
/// buffers, on any number of ranks. Parameters are matched by name, and must have the saved shapes
/// and a dtype that can hold the weights. The optimizer keeps its own state formats, `block_size`,
/// `master`, `grad_shard` and `compare_every`, and moments saved in another format are converted. A
/// buffer that is not loadable is left unchanged. An open step is discarded.
///
/// Every byte is verified before anything changes. If a read fails after that, the optimizer
/// refuses to step or save until a load succeeds. If another job saves to the directory meanwhile,
/// either the old or the new checkpoint is loaded.
MPX_EXPORT CheckpointInfo load_checkpoint(const std::filesystem::path& directory,
                                          ShardedAdamW& optimizer, LossScaler& scaler,
                                          const std::vector<NamedBuffer>& buffers = {});
MPX_EXPORT CheckpointInfo load_checkpoint(const std::filesystem::path& directory,
                                          ShardedAdamW& optimizer,
                                          const std::vector<NamedBuffer>& buffers = {});

/// Reads only the manifest. Returns nullopt if no save to `directory` has completed.
MPX_EXPORT std::optional<CheckpointInfo> inspect_checkpoint(const std::filesystem::path& directory,
                                                            const Communicator& comm);

}  // namespace mpx
