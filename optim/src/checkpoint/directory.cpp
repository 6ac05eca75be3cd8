#include "checkpoint/directory.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "reduce/arguments.hpp"
#include "state/optimizer.hpp"

namespace mpx::detail {
namespace {

constexpr std::string_view kPrefix = "mpx-";
constexpr std::string_view kShardSuffix = ".safetensors";
constexpr std::string_view kDraftSuffix = ".manifest";
constexpr std::size_t kRandomDigits = 16;
constexpr std::size_t kIdDigits = 24;
constexpr std::size_t kLongestManifest = std::size_t{256} << 20;

std::string id_from(std::string_view random) {
  return (std::string(random) + hex(checksum(std::as_bytes(std::span(random)))))
      .substr(0, kIdDigits);
}

// Takes `start` and then at least one digit from the front of `text`.
bool take_number(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  const std::size_t end = std::min(text.size(), text.find_first_not_of("0123456789", start.size()));
  text.remove_prefix(end);
  return end > start.size();
}

// Not with std::filesystem, whose iterator ends the process if memory runs out.
std::vector<std::string> own_files(const Path& directory) {
  const auto close = [](DIR* open) { closedir(open); };
  const std::unique_ptr<DIR, decltype(close)> listing(opendir(directory.c_str()));
  std::vector<std::string> names;
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    struct stat status {};
    if (is_own_name(entry->d_name) &&
        fstatat(dirfd(listing.get()), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISREG(status.st_mode))
      names.emplace_back(entry->d_name);
  }
  return names;
}

}  // namespace

std::string new_save_id() { return id_from(hex(random_bits())); }

std::string shard_name(std::string_view save_id, int rank, int ranks) {
  return std::string(kPrefix).append(save_id) + "-" + std::to_string(rank) + "-of-" +
         std::to_string(ranks).append(kShardSuffix);
}

bool is_own_name(std::string_view name) {
  if (!name.starts_with(kPrefix) || name.size() < kPrefix.size() + kIdDigits) return false;
  const std::string_view id = name.substr(kPrefix.size(), kIdDigits);
  if (id.find_first_not_of("0123456789abcdef") != std::string_view::npos ||
      id != id_from(id.substr(0, kRandomDigits)))
    return false;
  name.remove_prefix(kPrefix.size() + kIdDigits);
  return name == kDraftSuffix ||
         (take_number(name, "-") && take_number(name, "-of-") && name == kShardSuffix);
}

std::string save_id_of(std::string_view name) {
  return std::string(name.substr(kPrefix.size(), kIdDigits));
}

std::optional<std::string> read_manifest_text(const Path& directory) {
  if (directory.empty()) reject("the directory's name is empty");
  look_again(directory / kManifestName);
  const std::optional<File> file = File::find(directory / kManifestName);
  if (!file) return std::nullopt;
  if (const std::size_t bytes = file->size(); bytes > kLongestManifest) {
    bad_format(file->path().string() + ": it has " + std::to_string(bytes) +
               " bytes, too many for a manifest");
  }
  return file->read_all(kLongestManifest);
}

void no_checkpoint(const Path& directory) {
  throw Error(ErrorCode::file, "there is no checkpoint: " + (directory / kManifestName).string() +
                                   " does not exist");
}

Transaction::Transaction(const Path& directory, std::string save_id)
    : directory_(File::make_directory(directory)), id_(std::move(save_id)) {
  for (const std::string& name : own_files(directory)) earlier_.insert(save_id_of(name));
  Claim claim = Claim::manifest;
  try {
    if (const auto old = read_manifest_text(directory)) claim = claim_of(*old);
  } catch (const Error&) {
    // On NFS a read fails if another save replaces the file meanwhile.
    if (const auto old = read_manifest_text(directory)) claim = claim_of(*old);
  }
  if (claim == Claim::foreign || (claim == Claim::not_json && own_files(directory).empty())) {
    throw Error(ErrorCode::file,
                (directory / kManifestName).string() +
                    " is not mpx's, and would be replaced; save to another directory");
  }
  File::create(draft_of(id_));
}

Path Transaction::draft_of(std::string_view save_id) const {
  return directory_.path() / std::string(kPrefix).append(save_id).append(kDraftSuffix);
}

void Transaction::check_alone(std::span<const std::string> save_ids) const {
  for (const std::string& id : save_ids) {
    if (id.empty() || id == id_ || is_missing(draft_of(id))) continue;
    throw Error(ErrorCode::file, "another save to " + directory_.path().string() +
                                     " is under way; give each optimizer a directory of its own");
  }
}

void Transaction::check_not_overtaken() const {
  look_again(draft_of(id_));
  if (!is_missing(draft_of(id_))) return;
  throw Error(ErrorCode::file, "another save to " + directory_.path().string() +
                                   " began later and has taken this one's place; give each job a "
                                   "directory of its own");
}

void Transaction::write_draft(std::string manifest) {
  if (manifest.size() > kLongestManifest) reject("there are more tensors than a manifest can list");
  manifest_ = std::move(manifest);
  File file = File::reopen(draft_of(id_));
  file.append(std::as_bytes(std::span(manifest_)));
  file.sync_and_close();
  directory_.sync();  // The shards' names must not be lost once the manifest is not.
}

void Transaction::commit() {
  std::erase_if(earlier_, [&](const std::string& id) {
    return !is_missing(draft_of(id)) && !remove_file(draft_of(id));
  });
  try {
    rename_file(draft_of(id_), directory_.path() / kManifestName);
  } catch (const Error&) {
    // NFS sends a request again if the reply is lost, and the second rename then fails.
    if (read_manifest_text(directory_.path()) != manifest_) {
      check_not_overtaken();
      throw;
    }
  }
  directory_.sync();
}

void Transaction::remove_earlier_saves() const { remove_files_of(earlier_); }

void Transaction::roll_back() const { remove_files_of({id_}); }

void Transaction::remove_files_of(const std::set<std::string>& save_ids) const {
  for (const std::string& name : own_files(directory_.path())) {
    if (save_ids.contains(save_id_of(name))) remove_file(directory_.path() / name);
  }
}

}  // namespace mpx::detail
