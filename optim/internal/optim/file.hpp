// Files and directories, with the calls that make changes durable. Every failure is an Error with
// the code `file`, which names the path and the cause. A name counts as missing only once the file
// system has been asked again, since a client of a shared one remembers names that it did not find.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace mpx::detail {

using Path = std::filesystem::path;

class File {
 public:
  // Opens a regular file for reading. Returns nullopt if there is nothing at `path`.
  static std::optional<File> find(const Path& path);
  static File open(const Path& path);
  // It must not exist.
  static File create(const Path& path);
  // For writing. It must exist, and is not made again.
  static File reopen(const Path& path);
  // Opens a directory, first creating it and its parents durably if they are missing.
  static File make_directory(const Path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] std::size_t size() const;
  void read(std::size_t offset, std::span<std::byte> to) const;
  [[nodiscard]] std::string read_text(std::size_t offset, std::size_t bytes) const;
  // Reads to the end of the file, even if size() is stale, or until it has more than `most` bytes.
  [[nodiscard]] std::string read_all(std::size_t most) const;

  void append(std::span<const std::byte> bytes);
  // For a directory, this makes its entries durable.
  void sync();
  // NFS reports some failures to write only here.
  void sync_and_close();

 private:
  File(Path path, int flags, const char* action);

  Path path_;
  int descriptor_ = -1;
  std::size_t appended_ = 0;
};

// Makes a client of a shared file system drop what it has cached about `path`, as far as it can.
void look_again(const Path& path);
bool is_missing(const Path& path);

void rename_file(const Path& from, const Path& to);

// Returns whether it is gone.
bool remove_file(const Path& path);

}  // namespace mpx::detail
