#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "handshake/control.hpp"
#include "shm/descriptor.hpp"

namespace mpx::detail {

using Counter = std::atomic<std::uint64_t>;
static_assert(Counter::is_always_lock_free);

// Processors fetch cache lines in pairs, so what different ranks write lies this far apart.
inline constexpr std::size_t kApart = 128;

// Memory that processes share through a file with no name, so that nothing is left behind however
// they end. Failures throw an Error with the code `system`.
class SharedFile {
 public:
  SharedFile() = default;
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  // Collective over all ranks. The first rank of each host creates the file, and each rank that
  // gets it runs `use`. If that fails on any rank, all return the reason.
  [[nodiscard]] std::string connect(Control& control, std::size_t bytes,
                                    const std::function<void()>& use);

  // Gives a range its pages now, so that using it cannot fault later. They are near this thread.
  void reserve(std::size_t offset, std::size_t bytes) const;
  std::byte* map(std::size_t bytes);

  // Locks one byte until this object or its process ends. A forked child does not hold the lock.
  // Returns false where the system has no such locks.
  bool lock(std::size_t byte);
  [[nodiscard]] bool is_locked(std::size_t byte) const;

  // The mapping stays.
  void close() { file_ = {}; }

 private:
  void create(std::size_t bytes);

  Descriptor file_;
  Token token_ = 0;
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  void* lock_ = nullptr;
};

}  // namespace mpx::detail
