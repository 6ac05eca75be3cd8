#include "support/disk_hook.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

namespace mpx::test {

DiskHook& disk_hook() {
  thread_local DiskHook hook;
  return hook;
}

namespace {

bool fails(const char* call, const char* path) {
  if (!disk_hook()) return false;
  errno = disk_hook()(call, std::filesystem::path(path).filename());
  return errno != 0;
}

bool fails(const char* call, int descriptor) {
  return disk_hook() &&
         fails(
             call,
             std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor)).c_str());
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" {

int __real_open(const char* path, int flags, ...);
ssize_t __real_pread(int descriptor, void* to, size_t bytes, off_t offset);
ssize_t __real_write(int descriptor, const void* from, size_t bytes);
int __real_fsync(int descriptor);
int __real_rename(const char* from, const char* to);
int __real_unlink(const char* path);

int __wrap_open(const char* path, int flags, mode_t mode) {
  return (flags & O_CREAT) != 0 && fails("create", path) ? -1 : __real_open(path, flags, mode);
}

ssize_t __wrap_pread(int descriptor, void* to, size_t bytes, off_t offset) {
  return fails("read", descriptor) ? -1 : __real_pread(descriptor, to, bytes, offset);
}

ssize_t __wrap_write(int descriptor, const void* from, size_t bytes) {
  if (fails("write", descriptor)) return -1;
  return __real_write(descriptor, from,
                      disk_hook() ? std::min(bytes, std::max<size_t>(bytes / 2, 2000)) : bytes);
}

int __wrap_fsync(int descriptor) {
  return fails("sync", descriptor) ? -1 : __real_fsync(descriptor);
}

int __wrap_rename(const char* from, const char* to) {
  return fails("rename", to) ? -1 : __real_rename(from, to);
}

int __wrap_unlink(const char* path) { return fails("remove", path) ? -1 : __real_unlink(path); }
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace mpx::test
