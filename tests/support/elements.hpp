#pragma once

#include <array>
#include <memory>
#include <vector>

#include "mpx/buffer.hpp"
#include "oracle/numbers.hpp"

namespace mpx::test {

inline constexpr std::array kFloatTypes = {DType::fp32,    DType::fp16, DType::bf16,
                                           DType::e4m3fn,  DType::e5m2, DType::e4m3fnuz,
                                           DType::e4m3b15, DType::hif8};

using Values = std::vector<float>;
using Bytes = std::vector<unsigned char>;

// Elements of any dtype in the target's memory, read and written as codes. There is no byte to
// spare, so that AddressSanitizer and the simulator see any access beyond them. On a device, each
// read and write comes after the work on the default stream.
class Elements {
 public:
  Elements(DType dtype, std::size_t count, oracle::Code fill = 0);
  Elements(DType dtype, const Bytes& bytes);
  Elements(const Elements& other) : Elements(other.dtype_, other.bytes()) {}
  Elements(Elements&&) = default;
  // The elements stay where they are, so the sizes must be equal.
  Elements& operator=(const Elements& other);

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Buffer buffer() { return part(0, size_); }
  [[nodiscard]] Buffer part(std::size_t first, std::size_t count);

  void set(std::size_t index, oracle::Code code);
  oracle::Code operator[](std::size_t index) const;
  bool operator==(const Elements& other) const {
    return dtype_ == other.dtype_ && bytes() == other.bytes();
  }

  [[nodiscard]] Bytes bytes() const;
  // These round on the host.
  [[nodiscard]] Values values() const;
  void assign(const Values& values);

 private:
  void write(std::size_t offset, const void* from, std::size_t bytes);

  DType dtype_;
  std::size_t size_;
  Memory memory_;
  std::shared_ptr<std::byte> data_;
};

Elements elements_of(DType dtype, const Values& values);
inline Elements floats(const Values& values) { return elements_of(DType::fp32, values); }

// The bytes of a buffer in any memory.
Bytes bytes_of(const ConstBuffer& buffer);

}  // namespace mpx::test
