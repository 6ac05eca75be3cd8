#include "shared_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <system_error>

#include "mpx/error.hpp"

namespace mpx::detail {
namespace {

[[noreturn]] void fail(const char* action, int error = errno) {
  throw Error(ErrorCode::system,
              std::string(action) + ": " + std::generic_category().message(error));
}

std::string label(std::uint64_t token) { return "mpx-" + std::to_string(token); }

}  // namespace

SharedFile::~SharedFile() {
  close();
  if (data_ != nullptr) munmap(data_, bytes_);
}

SharedFile::Address SharedFile::create(std::size_t bytes) {
  std::uint64_t token = 0;
  if (getentropy(&token, sizeof(token)) != 0) fail("getentropy");
  // Growing a file past this limit would raise SIGXFSZ, which ends the process.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) fail("RLIMIT_FSIZE", EFBIG);
  descriptor_ = memfd_create(label(token).c_str(), MFD_CLOEXEC);
  if (descriptor_ < 0) fail("memfd_create");
  if (ftruncate(descriptor_, static_cast<off_t>(bytes)) != 0) fail("ftruncate");
  return {getpid(), descriptor_, token};
}

void SharedFile::open(const Address& address) {
  const std::string path =
      "/proc/" + std::to_string(address.pid) + "/fd/" + std::to_string(address.descriptor);
  // In another pid namespace the path may lead to a stranger's file, which must not be opened.
  std::array<char, 128> target{};
  if (readlink(path.c_str(), target.data(), target.size() - 1) < 0)
    fail("finding the first rank's memory in /proc");
  if (std::string_view(target.data()).find(label(address.token)) == std::string_view::npos) {
    fail("finding the first rank's memory in /proc", ESRCH);
  }
  descriptor_ = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor_ < 0) fail("opening the first rank's memory in /proc");
}

void SharedFile::reserve(std::size_t offset, std::size_t bytes) const {
  while (fallocate(descriptor_, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) fail("fallocate");
  }
}

std::byte* SharedFile::map(std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) fail("mmap");
  // A forked child, such as a data loader's worker, would keep the pages alive.
  madvise(data, bytes, MADV_DONTFORK);
  bytes_ = bytes;
  return data_ = static_cast<std::byte*>(data);
}

void SharedFile::close() {
  if (descriptor_ >= 0) ::close(descriptor_);
  descriptor_ = -1;
}

}  // namespace mpx::detail
