// Files and directories, with the calls that make changes durable. Every failure is an Error with
// the code `file`, which names the path and the cause.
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
  // Of a regular file. Nothing if there is none at `path`.
  static std::optional<File> find(const Path& path);
  static File open(const Path& path);
  // It must not exist.
  static File create(const Path& path);
  // Makes it and its parents, durably, if need be.
  static File make_directory(const Path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] std::size_t size() const;
  void read(std::size_t offset, std::span<std::byte> to) const;
  [[nodiscard]] std::string read_text(std::size_t offset, std::size_t bytes) const;

  void append(std::span<const std::byte> bytes);
  // For a directory, this makes its entries durable.
  void sync();
  // NFS reports some failures to write only here.
  void sync_and_close();

  // Until it is closed. Returns false if another holds the lock, and true where there are no locks.
  bool try_lock();

 private:
  File(Path path, int flags, const char* action);

  Path path_;
  int descriptor_ = -1;
};

void rename_file(const Path& from, const Path& to);

// A failure leaves the file, and is not reported.
void remove_file(const Path& path);

}  // namespace mpx::detail
