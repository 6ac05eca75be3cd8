// Saving and loading an optimizer, its weights, a scaler and the trainer's own state as one whole.
// A checkpoint is a directory, which all ranks must see. It is the same from the host and from a
// device, for all of which a save or a load waits.
//
// The calls are collective, over the scaler's ranks if there is a scaler. Under a wider one, each
// optimizer has a directory of its own. Every rank gets the same Error: `file` if a file cannot be
// read or written, `format` if one is damaged, foreign or newer, and `mismatch` if the checkpoint
// is of other parameters.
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

/// State of the trainer's own, such as its position in the data. It is on the host or on the
/// communicator's device.
struct NamedBuffer {
  std::string name;
  Buffer buffer;
  /// Whether each rank has its own, of any count. If not, all ranks must hold the same bytes.
  bool per_rank = false;
};

struct CheckpointInfo {
  struct Entry {
    std::string name;
    DType dtype = DType::uint8;
    bool per_rank = false;
    /// Whether it can be loaded here. A buffer per rank needs the number of ranks that saved it.
    bool loadable = true;
    /// On this rank, if it is loadable.
    std::size_t count = 0;
  };

  int format_version = 0;
  /// How many saved it.
  int ranks = 0;
  bool has_scaler = false;
  std::vector<Entry> buffers = {};
  /// Their names.
  std::vector<std::string> parameters = {};
  /// Tells this save from every other.
  std::string id = {};
};

/// Replaces the checkpoint at `directory`, which is made if need be. After a crash, a kill or a
/// full disk at any moment, the directory holds the old checkpoint or the new one, whole. So the
/// disk needs room for both. Files that mpx did not write are left alone.
///
/// That holds with other jobs saving there too, on any clients of a shared file system. A save
/// fails if one that began later is completed first, or with `mismatch` if the ranks' weights
/// differ.
MPX_EXPORT void save_checkpoint(const std::filesystem::path& directory,
                                const ShardedAdamW& optimizer, const LossScaler& scaler,
                                const std::vector<NamedBuffer>& buffers = {});
MPX_EXPORT void save_checkpoint(const std::filesystem::path& directory,
                                const ShardedAdamW& optimizer,
                                const std::vector<NamedBuffer>& buffers = {});

/// Restores the weights, the moments, the step counts, the options, the scaler and the buffers that
/// are listed, on any number of ranks. Parameters are matched by name, and must have the saved
/// shapes and a dtype that can hold the weights. The optimizer keeps its own
/// state formats, block size, `master`, `grad_shard` and `compare_every`, and moments in another
/// are converted. A buffer that is not loadable is left as it is. An open step is discarded.
///
/// Every byte is verified before anything changes. Should a file fail after that, the optimizer
/// refuses to step or save until a load succeeds. If another job saves there meanwhile, the result
/// is the old checkpoint or the new one.
MPX_EXPORT CheckpointInfo load_checkpoint(const std::filesystem::path& directory,
                                          ShardedAdamW& optimizer, LossScaler& scaler,
                                          const std::vector<NamedBuffer>& buffers = {});
MPX_EXPORT CheckpointInfo load_checkpoint(const std::filesystem::path& directory,
                                          ShardedAdamW& optimizer,
                                          const std::vector<NamedBuffer>& buffers = {});

/// Reads the manifest alone. Returns nothing if no save to `directory` has been completed.
MPX_EXPORT std::optional<CheckpointInfo> inspect_checkpoint(const std::filesystem::path& directory,
                                                            const Communicator& comm);

}  // namespace mpx
