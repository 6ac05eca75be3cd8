#include "shm/shared_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <optional>

#include "mpx/error.hpp"

namespace mpx::detail {
namespace {

// How another process finds the file, while its maker keeps it open.
struct FileAddress {
  std::int32_t pid;
  std::int32_t descriptor;
  Token token;
};

struct flock lock_on(std::size_t byte) {
  struct flock range {};
  range.l_type = F_WRLCK;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(byte);
  range.l_len = 1;
  return range;
}

void* map_unforked(const Descriptor& file, std::size_t bytes, int access, int flags) {
  void* const data = mmap(nullptr, bytes, access, flags, file.number(), 0);
  if (data == MAP_FAILED) throw_system_error("mmap");
  // A forked child, such as a data loader's worker, would keep the pages and the lock alive.
  madvise(data, bytes, MADV_DONTFORK);
  return data;
}

}  // namespace

SharedFile::~SharedFile() {
  if (data_ != nullptr) munmap(data_, bytes_);
  if (lock_ != nullptr) munmap(lock_, 1);
}

void SharedFile::create(std::size_t bytes) {
  // Growing a file past this limit would raise SIGXFSZ, which ends the process.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes)
    throw_system_error("RLIMIT_FSIZE", EFBIG);
  token_ = new_token();
  Descriptor file(memfd_create(name_of(token_).c_str(), MFD_CLOEXEC), "memfd_create");
  if (ftruncate(file.number(), static_cast<off_t>(bytes)) != 0) throw_system_error("ftruncate");
  file_ = std::move(file);
}

std::string SharedFile::connect(Control& control, std::size_t bytes,
                                const std::function<void()>& use) {
  Fault fault;
  const std::vector<int>& members = control.group().local_ranks;
  const bool is_maker = control.group().rank == members.front();
  if (is_maker) fault = attempt([&] { create(bytes); });
  const FileAddress made =
      control.gather(FileAddress{getpid(), file_.number(), token_})[members.front()];
  token_ = made.token;

  std::optional<Inbox> inbox;
  if (!is_maker && made.descriptor >= 0) {
    try {
      file_ = open_through_proc(std::to_string(made.pid), made.descriptor, token_);
    } catch (const Error&) {
      fault = attempt([&] { inbox.emplace(); });
    }
  }
  const std::vector<Token> inboxes = control.gather(inbox ? inbox->address() : 0);
  if (std::ranges::max(inboxes) != 0) {
    for (const int rank : members) {
      if (is_maker && inboxes[rank] != 0 && !fault)
        fault = attempt([&] { Inbox::send(inboxes[rank], file_, token_); });
    }
    control.check_in();
    if (inbox) fault = attempt([&] { file_ = inbox->receive(token_); });
  }
  if (!fault && file_.number() >= 0) fault = attempt(use);
  const Fault any = control.compare({{}, fault});
  return any ? any->what() : "";
}

void SharedFile::reserve(std::size_t offset, std::size_t bytes) const {
  while (fallocate(file_.number(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) throw_system_error("fallocate");
  }
}

std::byte* SharedFile::map(std::size_t bytes) {
  data_ = static_cast<std::byte*>(map_unforked(file_, bytes, PROT_READ | PROT_WRITE, MAP_SHARED));
  bytes_ = bytes;
  return data_;
}

// The lock belongs to an open file of this object's own, which only a mapping keeps open.
bool SharedFile::lock(std::size_t byte) {
  try {
    const Descriptor own = open_through_proc("self", file_.number(), token_);
    lock_ = map_unforked(own, 1, PROT_NONE, MAP_PRIVATE);
    struct flock range = lock_on(byte);
    if (fcntl(own.number(), F_OFD_SETLK, &range) != 0) return false;
  } catch (const Error&) {
    return false;
  }
  return is_locked(byte);  // A kernel that only emulates Linux may have dropped it by now.
}

bool SharedFile::is_locked(std::size_t byte) const {
  struct flock range = lock_on(byte);
  return fcntl(file_.number(), F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

}  // namespace mpx::detail
