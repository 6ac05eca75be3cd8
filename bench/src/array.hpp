#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>

#include "mpx/buffer.hpp"

namespace mpx::bench {

// Zeroed elements on huge pages where there are any, as the library's own state is.
class Array {
 public:
  Array(std::size_t count, DType dtype) : buffer_{nullptr, count, dtype} {
    const std::size_t size = bytes();
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, size, MADV_HUGEPAGE);
    memory_ = {memory, [size](void* start) { munmap(start, size); }};
    buffer_.data = memory;
  }

  [[nodiscard]] std::size_t bytes() const { return buffer_.count * size_of(buffer_.dtype); }
  [[nodiscard]] const Buffer& all() const { return buffer_; }
  [[nodiscard]] Buffer part(std::size_t first, std::size_t count) const {
    return {static_cast<std::byte*>(buffer_.data) + first * size_of(buffer_.dtype), count,
            buffer_.dtype};
  }

 private:
  Buffer buffer_;
  std::shared_ptr<void> memory_;
};

}  // namespace mpx::bench
