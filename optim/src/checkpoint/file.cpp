#include "optim/file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>
#include <vector>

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

bool is_not_found(const Path& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) != 0 && errno == ENOENT;
}

// Unlike is_not_found(), it follows a symbolic link.
bool leads_nowhere(const Path& path) { return access(path.c_str(), F_OK) != 0 && errno == ENOENT; }

Path parent_of(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

}  // namespace

void look_again(const Path& path) {
  const Path parent = parent_of(path);
  if (parent != path && leads_nowhere(parent)) look_again(parent);
  std::error_code no_link;
  if (const Path target = std::filesystem::read_symlink(path, no_link);
      !no_link && leads_nowhere(path))
    look_again(parent / target);
  // NFS checks its cached names when their directory is opened.
  if (const int directory = ::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
      directory >= 0)
    close(directory);
  // FUSE looks a name up anew before it makes one. This makes none, as a directory takes no links.
  [[maybe_unused]] const int refused = link((parent / ".").c_str(), path.c_str());
}

bool is_missing(const Path& path) {
  if (!is_not_found(path)) return false;
  look_again(path);
  return is_not_found(path);
}

File::File(Path path, int flags, const char* action) : path_(std::move(path)) {
  const auto try_open = [&] { return ::open(path_.c_str(), flags | O_CLOEXEC, 0666); };
  descriptor_ = checked(action, path_, [&] {
    const int first = try_open();
    if (first >= 0 || errno != ENOENT) return first;
    look_again(path_);
    return try_open();
  });
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      appended_(other.appended_) {}

File& File::operator=(File&& other) noexcept {
  path_.swap(other.path_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(appended_, other.appended_);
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

File File::reopen(const Path& path) { return {path, O_WRONLY, "write"}; }

File File::make_directory(const Path& path) {
  std::vector<Path> missing;
  for (Path above = path; is_missing(above) && above != "."; above = parent_of(above))
    missing.push_back(above);
  for (; !missing.empty(); missing.pop_back()) {
    const Path& next = missing.back();
    checked("create", next,
            [&] { return mkdir(next.c_str(), 0777) == 0 || errno == EEXIST ? 0 : -1; });
    // A directory that may be written but not read cannot be opened, and so not synced.
    if (faccessat(AT_FDCWD, parent_of(next).c_str(), R_OK, AT_EACCESS) == 0)
      File(parent_of(next), O_RDONLY | O_DIRECTORY, "open").sync();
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

std::string File::read_all(std::size_t most) const {
  constexpr std::size_t kMore = 4096;
  std::string text(std::min(size(), most) + kMore, '\0');
  std::size_t length = 0;
  for (std::size_t got = 1; got != 0 && length <= most; length += got) {
    if (length == text.size()) text.resize(length + kMore);
    got = checked("read", path_, [&] {
      return pread(descriptor_, &text[length], text.size() - length, static_cast<off_t>(length));
    });
  }
  text.resize(length);
  return text;
}

void File::append(std::span<const std::byte> bytes) {
  // A write past this limit would raise SIGXFSZ, which ends the process.
  appended_ += bytes.size();
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && appended_ > limit.rlim_cur) {
    fail("write", path_,
         "it would pass this process's limit of " + std::to_string(limit.rlim_cur) +
             " bytes per file (ulimit -f)");
  }
  while (!bytes.empty()) {
    bytes = bytes.subspan(
        checked("write", path_, [&] { return write(descriptor_, bytes.data(), bytes.size()); }));
  }
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file.
void File::sync() {
  checked("write", path_, [&] {
    if (fsync(descriptor_) == 0) return 0;
    // Some file systems cannot sync, or not a directory, and each has its own way to say so.
    const int error = errno;
    if (error == EINVAL || error == ENOTSUP || error == ENOSYS) return 0;
    const bool refused = error == EBADF || error == EACCES || error == EPERM || error == EISDIR;
    if (refused && S_ISDIR(status_of(descriptor_, path_).st_mode)) return 0;
    errno = error;
    return -1;
  });
}

void File::sync_and_close() {
  sync();
  const int descriptor = std::exchange(descriptor_, -1);
  checked("write", path_, [&] { return close(descriptor) == 0 || errno == EINTR ? 0 : -1; });
}

void rename_file(const Path& from, const Path& to) {
  checked("replace", to, [&] { return std::rename(from.c_str(), to.c_str()); });
}

bool remove_file(const Path& path) { return unlink(path.c_str()) == 0 || errno == ENOENT; }

}  // namespace mpx::detail
