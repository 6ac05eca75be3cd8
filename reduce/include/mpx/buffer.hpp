#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include "mpx/dtype.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what a cudaStream_t points to.

namespace mpx {

/// Where a buffer's bytes are. Device memory is a GPU's, as from `cudaMalloc`. Pinned memory is
/// host memory, and managed memory may be passed as either. An empty buffer is valid as either.
enum class Memory : std::uint8_t { host = 0, device = 1 };

/// A queue of work on a device. A `cudaStream_t` converts to it, and the default is CUDA's legacy
/// default stream. Calls on host memory ignore it.
struct Stream {
  constexpr Stream() = default;
  constexpr Stream(CUstream_st* stream) : handle(stream) {}

  void* handle = nullptr;
};

/// A factor that each element of an input is multiplied by, in fp32, as it is read: typically an
/// fp8 gradient's inverse scale. A factor of 1 is the same as none.
class Multiplier {
 public:
  constexpr Multiplier() = default;
  constexpr Multiplier(float value) : value_(value) {}
  /// The factor is read when the call runs. It lies in the same kind of memory as the buffer, and
  /// in none of the call's outputs.
  constexpr Multiplier(const float* pointer) : pointer_(pointer) {}

  [[nodiscard]] constexpr float value() const { return value_; }
  /// Null if the factor is value().
  [[nodiscard]] constexpr const float* pointer() const { return pointer_; }

 private:
  float value_ = 1;
  const float* pointer_ = nullptr;
};

/// A view of `count` elements that a call reads. `data` is aligned to the element's size, and may
/// be null when `count` is 0.
struct ConstBuffer {
  const void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::fp32;
  Memory memory = Memory::host;
  Multiplier multiplier = {};

  /// The same elements with `factor` as their multiplier.
  [[nodiscard]] constexpr ConstBuffer times(Multiplier factor) const {
    return {data, count, dtype, memory, factor};
  }
};

/// A view of `count` elements that a call may write.
struct Buffer {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::fp32;
  Memory memory = Memory::host;

  constexpr operator ConstBuffer() const { return {data, count, dtype, memory}; }

  /// The same elements as an input, with `factor` as their multiplier.
  [[nodiscard]] constexpr ConstBuffer times(Multiplier factor) const {
    return {data, count, dtype, memory, factor};
  }
};

/// A view of a list of outputs. A vector, array or span of Buffers converts to it.
using BufferList = std::span<const Buffer>;

/// A view of a list of inputs. A vector, array or span of ConstBuffers or Buffers converts to it.
class ConstBufferList {
 public:
  template <std::convertible_to<std::span<const ConstBuffer>> List>
  constexpr ConstBufferList(const List& buffers) : read_only_(buffers) {}
  template <std::convertible_to<BufferList> List>
  constexpr ConstBufferList(const List& buffers) : writable_(buffers) {}

  [[nodiscard]] constexpr std::size_t size() const { return read_only_.size() + writable_.size(); }
  constexpr ConstBuffer operator[](std::size_t index) const {
    return writable_.empty() ? read_only_[index] : writable_[index];
  }

 private:
  std::span<const ConstBuffer> read_only_;
  BufferList writable_;
};

}  // namespace mpx
