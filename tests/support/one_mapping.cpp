// ThreadSanitizer knows memory by its address, so it cannot see ranks meet in a file that each has
// mapped for itself. Linked in place of mmap, this gives them one mapping. It then holds the
// shared-memory protocol to C++'s memory model, which is as weak as any processor's.
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace {

struct Mapping {
  ino_t file;
  void* data;
  int users;
};

std::mutex mutex;
std::vector<Mapping> mappings;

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
  if (data != MAP_FAILED) mappings.push_back({file.st_ino, data, 1});
  return data;
}

int __wrap_munmap(void* data, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (const auto known = std::ranges::find(mappings, data, &Mapping::data);
      known != mappings.end()) {
    if (--known->users > 0) return 0;
    mappings.erase(known);
  }
  return __real_munmap(data, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
