#include "support/elements.hpp"

#include <cstring>
#include <stdexcept>

#include "mpx/local.hpp"
#include "oracle/device_memory.hpp"
#include "support/target.hpp"

namespace mpx::test {
namespace {

Bytes repeated(DType dtype, std::size_t count, oracle::Code code) {
  const std::size_t width = size_of(dtype);
  Bytes bytes(count * width);
  for (std::size_t i = 0; code != 0 && i < count; ++i) std::memcpy(&bytes[i * width], &code, width);
  return bytes;
}

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (on_device()) return oracle::allocate_on_device(bytes);
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

void read(void* to, const ConstBuffer& from) {
  const std::size_t bytes = from.count * size_of(from.dtype);
  if (from.memory == Memory::device) return oracle::download(to, from.data, bytes);
  if (bytes != 0) std::memcpy(to, from.data, bytes);
}

}  // namespace

Elements::Elements(DType dtype, std::size_t count, oracle::Code fill)
    : Elements(dtype, repeated(dtype, count, fill)) {}

Elements::Elements(DType dtype, const Bytes& bytes)
    : dtype_(dtype),
      size_(bytes.size() / size_of(dtype)),
      memory_(target().memory),
      data_(allocate(bytes.size())) {
  write(0, bytes.data(), bytes.size());
}

Elements& Elements::operator=(const Elements& other) {
  if (other.dtype_ != dtype_ || other.size_ != size_) throw std::logic_error("other elements");
  if (this == &other) return *this;
  const Bytes all = other.bytes();
  write(0, all.data(), all.size());
  return *this;
}

// NOLINTNEXTLINE(readability-make-member-function-const): the elements can be written through it.
Buffer Elements::part(std::size_t first, std::size_t count) {
  return {data_.get() + first * size_of(dtype_), count, dtype_, memory_};
}

void Elements::write(std::size_t offset, const void* from, std::size_t bytes) {
  if (memory_ == Memory::device) return oracle::upload(data_.get() + offset, from, bytes);
  if (bytes != 0) std::memcpy(data_.get() + offset, from, bytes);
}

void Elements::set(std::size_t index, oracle::Code code) {
  write(index * size_of(dtype_), &code, size_of(dtype_));
}

oracle::Code Elements::operator[](std::size_t index) const {
  oracle::Code code = 0;
  read(&code, {data_.get() + index * size_of(dtype_), 1, dtype_, memory_});
  return code;
}

Bytes Elements::bytes() const { return bytes_of({data_.get(), size_, dtype_, memory_}); }

Values Elements::values() const {
  Values values(size_);
  convert({bytes().data(), size_, dtype_}, {values.data(), size_});
  return values;
}

void Elements::assign(const Values& values) {
  Bytes bytes(size_ * size_of(dtype_));
  convert({values.data(), values.size()}, {bytes.data(), size_, dtype_});
  write(0, bytes.data(), bytes.size());
}

Elements elements_of(DType dtype, const Values& values) {
  Elements elements(dtype, values.size());
  elements.assign(values);
  return elements;
}

Bytes bytes_of(const ConstBuffer& buffer) {
  Bytes bytes(buffer.count * size_of(buffer.dtype));
  read(bytes.data(), buffer);
  return bytes;
}

}  // namespace mpx::test
