// ThreadSanitizer knows memory by its address, so it cannot see ranks meet in a file that each has
// mapped for itself. Linked in place of mmap, this gives them one mapping. It then holds the
// shared-memory protocol to C++'s memory model, which is as weak as any processor's.
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>

namespace {

struct Mapping {
  ino_t file;
  void* data;
  int users;
};

std::mutex mutex;
std::array<Mapping, 1024> mappings;  // mmap must not throw, so this does not grow.

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" {

void* __real_mmap(void* at, size_t bytes, int access, int flags, int descriptor, off_t offset);
int __real_munmap(void* data, size_t bytes);

void* __wrap_mmap(void* at, size_t bytes, int access, int flags, int descriptor, off_t offset) {
  struct stat file = {};
  if (flags != MAP_SHARED || fstat(descriptor, &file) != 0)
    return __real_mmap(at, bytes, access, flags, descriptor, offset);
  const std::lock_guard lock(mutex);
  if (const auto known = std::ranges::find(mappings, file.st_ino, &Mapping::file);
      known != mappings.end()) {
    ++known->users;
    return known->data;
  }
  void* const data = __real_mmap(at, bytes, access, flags, descriptor, offset);
  const auto unused = std::ranges::find(mappings, 0, &Mapping::users);
  if (unused == mappings.end()) std::abort();
  if (data != MAP_FAILED) *unused = {file.st_ino, data, 1};
  return data;
}

int __wrap_munmap(void* data, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (const auto known = std::ranges::find(mappings, data, &Mapping::data);
      known != mappings.end()) {
    if (--known->users > 0) return 0;
    *known = {};
  }
  return __real_munmap(data, bytes);
}

// By default a process with threads sleeps for a second as it exits, and a sweep has hundreds.
[[gnu::visibility("default")]] const char* __tsan_default_options() { return "atexit_sleep_ms=0"; }
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
