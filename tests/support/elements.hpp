#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "mpx/buffer.hpp"
#include "oracle/numbers.hpp"

namespace mpx::test {

inline constexpr std::array kFloatTypes = {DType::fp32,    DType::fp16, DType::bf16,
                                           DType::e4m3fn,  DType::e5m2, DType::e4m3fnuz,
                                           DType::e4m3b15, DType::hif8};

// Elements of any dtype, read and written as codes. There is no byte to spare, so that
// AddressSanitizer sees any access beyond them.
class Elements {
 public:
  Elements(DType dtype, std::size_t count, oracle::Code fill = 0)
      : dtype_(dtype), width_(size_of(dtype)), bytes_(count * width_) {
    for (std::size_t i = 0; fill != 0 && i < count; ++i) set(i, fill);
  }

  [[nodiscard]] std::size_t size() const { return bytes_.size() / width_; }
  [[nodiscard]] Buffer buffer(Memory memory = Memory::host) {
    return {bytes_.data(), size(), dtype_, memory};
  }
  [[nodiscard]] Buffer part(std::size_t first, std::size_t count, Memory memory = Memory::host) {
    return {bytes_.data() + first * width_, count, dtype_, memory};
  }

  void set(std::size_t index, oracle::Code code) {
    std::memcpy(&bytes_[index * width_], &code, width_);
  }
  oracle::Code operator[](std::size_t index) const {
    oracle::Code code = 0;
    std::memcpy(&code, &bytes_[index * width_], width_);
    return code;
  }
  bool operator==(const Elements&) const = default;

 private:
  DType dtype_;
  std::size_t width_;
  std::vector<unsigned char> bytes_;
};

}  // namespace mpx::test
