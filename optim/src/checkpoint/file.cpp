#include "optim/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "mpx/error.hpp"

namespace mpx::detail {
namespace {

[[noreturn]] void fail(const char* action, const Path& path, const std::string& cause) {
  throw Error(ErrorCode::file,
              "cannot " + std::string(action) + " " + path.string() + ": " + cause);
}

// Repeats a system call that a signal interrupted.
template <class Call>
auto checked(const char* action, const Path& path, const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) fail(action, path, std::generic_category().message(errno));
  }
}

struct stat status_of(int descriptor, const Path& path) {
  struct stat status {};
  checked("read", path, [&] { return fstat(descriptor, &status); });
  return status;
}

bool is_missing(const Path& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) != 0 && errno == ENOENT;
}

}  // namespace

File::File(Path path, int flags, const char* action)
    : path_(std::move(path)),
      descriptor_(
          checked(action, path_, [&] { return ::open(path_.c_str(), flags | O_CLOEXEC, 0666); })) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  path_.swap(other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::optional<File> File::find(const Path& path) {
  if (is_missing(path)) return std::nullopt;
  return open(path);
}

File File::open(const Path& path) {
  File file(path, O_RDONLY | O_NONBLOCK, "open");  // Or a pipe in its place would block.
  if (!S_ISREG(status_of(file.descriptor_, path).st_mode))
    fail("read", path, "it is not a regular file");
  return file;
}

File File::create(const Path& path) { return {path, O_WRONLY | O_CREAT | O_EXCL, "create"}; }

File File::make_directory(const Path& path) {
  if (is_missing(path)) {
    File parent = make_directory(path.has_parent_path() ? path.parent_path() : ".");
    checked("create", path,
            [&] { return mkdir(path.c_str(), 0777) == 0 || errno == EEXIST ? 0 : -1; });
    parent.sync();
  }
  return {path, O_RDONLY | O_DIRECTORY, "open"};
}

std::size_t File::size() const { return status_of(descriptor_, path_).st_size; }

void File::read(std::size_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const std::size_t got = checked("read", path_, [&] {
      return pread(descriptor_, to.data(), to.size(), static_cast<off_t>(offset));
    });
    if (got == 0) fail("read", path_, "it ends early, at byte " + std::to_string(offset));
    offset += got;
    to = to.subspan(got);
  }
}

std::string File::read_text(std::size_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

// NOLINTBEGIN(readability-make-member-function-const): they change the file.
void File::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    bytes = bytes.subspan(
        checked("write", path_, [&] { return write(descriptor_, bytes.data(), bytes.size()); }));
  }
}

void File::sync() {
  // Some file systems cannot sync a directory, and need not.
  checked("write", path_, [&] { return fsync(descriptor_) == 0 || errno == EINVAL ? 0 : -1; });
}

bool File::try_lock() { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }
// NOLINTEND(readability-make-member-function-const)

void File::sync_and_close() {
  sync();
  const int descriptor = std::exchange(descriptor_, -1);
  checked("write", path_, [&] { return close(descriptor) == 0 || errno == EINTR ? 0 : -1; });
}

void rename_file(const Path& from, const Path& to) {
  checked("replace", to, [&] { return std::rename(from.c_str(), to.c_str()); });
}

void remove_file(const Path& path) { unlink(path.c_str()); }

}  // namespace mpx::detail
