#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "data/gpu.hpp"
#include "mpx/buffer.hpp"

namespace mpx::bench {

// Zeroed elements: on a GPU if there is one, and otherwise on huge pages where there are any, as
// the library's own state is.
class Array {
 public:
  Array(std::size_t count, DType dtype, Gpu* gpu = nullptr);

  [[nodiscard]] std::size_t bytes() const { return buffer_.count * size_of(buffer_.dtype); }
  [[nodiscard]] const Buffer& all() const { return buffer_; }
  [[nodiscard]] Buffer part(std::size_t first, std::size_t count) const {
    return {static_cast<std::byte*>(buffer_.data) + first * size_of(buffer_.dtype), count,
            buffer_.dtype, buffer_.memory};
  }

  // Uniform within `range`, and repeating after oracle::kPrimePeriod.
  void fill(std::uint64_t seed, float range) const;
  // Work on a GPU must have finished.
  [[nodiscard]] std::vector<float> values(std::size_t first, std::size_t count) const;

 private:
  Buffer buffer_;
  std::shared_ptr<void> memory_;
};

}  // namespace mpx::bench
