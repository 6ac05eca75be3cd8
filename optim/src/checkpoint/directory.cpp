#include "checkpoint/directory.hpp"

#include <algorithm>

#include <utility>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "random_bits.hpp"
#include "reduce/arguments.hpp"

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

std::vector<std::string> own_files(const Path& directory) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code gone;
    const std::string name = entry->path().filename();
    if (is_own_name(name) && is_regular_file(entry->symlink_status(gone))) names.push_back(name);
  }
  return names;
}

[[noreturn]] void refuse_to_share(const Path& directory) {
  throw Error(ErrorCode::file, "another save to " + directory.string() +
                                   " is under way; give each optimizer a directory of its own");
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

std::optional<std::string> read_manifest_text(const Path& directory) {
  if (directory.empty()) refuse("the directory's name is empty");
  const std::optional<File> file = File::find(directory / kManifestName);
  if (!file) return std::nullopt;
  const std::size_t bytes = file->size();
  if (bytes > kLongestManifest)
    bad_format(file->path().string() + ": it has " + std::to_string(bytes) +
               " bytes, too many for a manifest");
  return file->read_text(0, bytes);
}

Transaction::Transaction(const Path& directory, std::string save_id)
    : directory_(File::make_directory(directory)), id_(std::move(save_id)) {
  if (!directory_.try_lock()) refuse_to_share(directory);
  const std::optional<std::string> old = read_manifest_text(directory);
  const Claim claim = old ? claim_of(*old) : Claim::manifest;
  if (claim == Claim::foreign || (claim == Claim::not_json && own_files(directory).empty())) {
    throw Error(ErrorCode::file,
                (directory / kManifestName).string() +
                    " is not mpx's, and would be replaced; save to another directory");
  }
}

void Transaction::check_alone(std::span<const std::string> save_ids) const {
  for (const std::string& name : own_files(directory_.path())) {
    const std::string id = name.substr(kPrefix.size(), kIdDigits);
    if (id != id_ && std::count(save_ids.begin(), save_ids.end(), id) != 0)
      refuse_to_share(directory_.path());
  }
}

Path Transaction::draft() const {
  return directory_.path() / std::string(kPrefix).append(id_).append(kDraftSuffix);
}

void Transaction::write_draft(std::string_view manifest) {
  if (manifest.size() > kLongestManifest) refuse("there are more tensors than a manifest can list");
  File file = File::create(draft());
  file.append(std::as_bytes(std::span(manifest)));
  file.sync_and_close();
  directory_.sync();  // The shards' names must not be lost once the manifest is not.
}

void Transaction::commit() {
  rename_file(draft(), directory_.path() / kManifestName);
  directory_.sync();
}

void Transaction::remove_files(bool of_this_save) const {
  for (const std::string& name : own_files(directory_.path())) {
    if ((name.substr(kPrefix.size(), kIdDigits) == id_) == of_this_save)
      remove_file(directory_.path() / name);
  }
}

}  // namespace mpx::detail
