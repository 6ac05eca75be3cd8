#pragma once

#include <functional>
#include <memory>
#include <string>

#include "mpx/device.hpp"

namespace mpx::bench {

// The bench's own use of a GPU, beside mpx's. All of its work is on one stream.
class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string bus() const = 0;  // Such as 0000:07:00.
  [[nodiscard]] virtual std::size_t free_bytes() const = 0;
  [[nodiscard]] virtual Stream stream() const = 0;

  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void zero(void* to, std::size_t bytes) = 0;
  virtual void wait() = 0;

  // Records a CUDA event. The last kMarks can be compared, which waits for `to`.
  static constexpr std::size_t kMarks = 16;
  virtual std::size_t mark() = 0;
  virtual double seconds_between(std::size_t from, std::size_t to) = 0;

  double time(const std::function<void()>& work) {
    const std::size_t start = mark();
    work();
    return seconds_between(start, mark());
  }
};

// The device is the thread's current one.
std::unique_ptr<Gpu> open_gpu(const Device& device);

}  // namespace mpx::bench
