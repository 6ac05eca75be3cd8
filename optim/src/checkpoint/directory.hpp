// The files in a checkpoint's directory, and how a save replaces them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "optim/file.hpp"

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

  // Throws if one of these other saves has a file here.
  void check_alone(std::span<const std::string> save_ids) const;

  // These come in this order, once the shards are durable. Each is durable when it returns.
  void write_draft(std::string_view manifest);
  void commit();

  void remove_other_saves() const { remove_files(/*of_this_save=*/false); }
  // Only before commit(). Even one that failed may have renamed the file, on NFS.
  void roll_back() const { remove_files(/*of_this_save=*/true); }

 private:
  [[nodiscard]] Path draft() const;
  void remove_files(bool of_this_save) const;

  File directory_;
  std::string id_;
};

}  // namespace mpx::detail
