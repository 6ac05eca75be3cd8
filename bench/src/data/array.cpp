#include "data/array.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "mpx/local.hpp"
#include "oracle/device_memory.hpp"
#include "oracle/problem.hpp"

namespace mpx::bench {

Array::Array(std::size_t count, DType dtype, Gpu* gpu)
    : buffer_{nullptr, count, dtype, gpu != nullptr ? Memory::device : Memory::host} {
  const std::size_t size = bytes();
  if (gpu != nullptr) {
    memory_ = oracle::allocate_on_device(size);
    gpu->zero(memory_.get(), size);
    gpu->wait();
  } else {
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(memory, size, MADV_HUGEPAGE);
    memory_ = {memory, [size](void* start) { munmap(start, size); }};
  }
  buffer_.data = memory_.get();
}

void Array::fill(std::uint64_t seed, float range) const {
  std::vector<float> period(oracle::kPrimePeriod);
  for (std::size_t i = 0; i < period.size(); ++i)
    period[i] =
        static_cast<float>(static_cast<std::int32_t>(oracle::mix(seed, i))) * 0x1p-31F * range;
  const Array rounded(period.size(), buffer_.dtype);
  convert({period.data(), period.size()}, rounded.all());
  for (std::size_t first = 0; first < buffer_.count; first += period.size()) {
    const Buffer to = part(first, std::min(period.size(), buffer_.count - first));
    if (to.memory == Memory::device) {
      oracle::upload(to.data, rounded.all().data, to.count * size_of(to.dtype));
    } else {
      std::memcpy(to.data, rounded.all().data, to.count * size_of(to.dtype));
    }
  }
}

std::vector<float> Array::values(std::size_t first, std::size_t count) const {
  Buffer elements = part(first, count);
  std::vector<float> fetched(elements.memory == Memory::device ? count : 0);
  if (elements.memory == Memory::device) {
    oracle::download(fetched.data(), elements.data, count * size_of(elements.dtype));
    elements = {fetched.data(), count, elements.dtype};
  }
  std::vector<float> widened(count);
  convert(elements, {widened.data(), count});
  return widened;
}

}  // namespace mpx::bench
