// The files in a checkpoint's directory, and how a save replaces them.
#pragma once

#include <optional>
#include <set>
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
// `name` must satisfy is_own_name().
std::string save_id_of(std::string_view name);

// Nothing if there is no manifest.
std::optional<std::string> read_manifest_text(const Path& directory);
[[noreturn]] void no_checkpoint(const Path& directory);

// One save, on the rank that commits it. Other saves may run in the directory at the same time, on
// clients that share no lock and cache what they have seen. Three rules keep a whole checkpoint:
//
// 1. A save's first file is its draft, which is never made again. Renaming the draft over the
//    manifest is the commit. So once a draft is gone, its save has committed or never will.
// 2. Just before its commit, a save removes the drafts of the saves that it found when it began.
// 3. After its commit, it removes the other files of those whose draft was gone. Each of them is
//    either replaced by this commit or dead.
//
// No rule depends on reading the manifest, which may be stale. And of any two saves, at most one
// has found the other, so they cannot both fail by rule 2.
class Transaction {
 public:
  // Makes the directory and an empty draft. Refuses a manifest.json that is another program's.
  Transaction(const Path& directory, std::string save_id);

  // Throws if one of these other saves has begun here.
  void check_alone(std::span<const std::string> save_ids) const;
  // Throws if a later save has removed the draft.
  void check_not_overtaken() const;

  // These come in this order, once the shards are durable. The first two are durable on return.
  void write_draft(std::string manifest);
  void commit();
  void remove_earlier_saves() const;

  // Only before commit(). Even one that failed may have renamed the file, on NFS.
  void roll_back() const;

 private:
  [[nodiscard]] Path draft_of(std::string_view save_id) const;
  void remove_files_of(const std::set<std::string>& save_ids) const;

  File directory_;
  std::string id_;
  std::set<std::string> earlier_;  // Their ids.
  std::string manifest_;
};

}  // namespace mpx::detail
