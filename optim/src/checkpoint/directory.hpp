// The files in a checkpoint's directory, and how a save replaces them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/file.hpp"

namespace mpx::detail {

inline constexpr std::string_view kManifestName = "manifest.json";

// The names of a save's files hold its id, which has a checksum of itself in it. So mpx knows its
// own files, even those that a crash has left empty.
std::string new_save_id();
std::string shard_name(std::string_view save_id, int rank, int ranks);
bool is_own_name(std::string_view name);

// Nothing if there is no manifest.
std::optional<std::string> read_manifest_text(const Path& directory);

// One save, on the rank that commits it. No other save can open the directory meanwhile.
class Transaction {
 public:
  // Makes the directory. Refuses one whose manifest.json is another program's.
  Transaction(const Path& directory, std::string save_id);

  // Once the shards are durable. Puts the manifest in place durably, and then deletes the files of
  // all other saves.
  void commit(std::string_view manifest);

  // Deletes this save's files, unless its manifest may be in place.
  void roll_back() const;

 private:
  void remove_files(bool of_this_save) const;

  File directory_;
  std::string id_;
  bool may_be_in_place_ = false;
};

}  // namespace mpx::detail
