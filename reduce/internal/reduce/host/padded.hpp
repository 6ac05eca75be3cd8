// Copies of an array's last elements, filled up with zeros, so that loops need only take whole
// blocks and never touch what lies beyond.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "reduce/host/quantizer.hpp"

namespace mpx::detail {

// At most the bytes of the largest block in fp32.
class Padded {
 public:
  Padded() = default;
  Padded(const void* origin, std::size_t bytes, std::size_t padded_bytes) {
    fetch(origin, bytes, padded_bytes);
  }

  std::byte* fetch(const void* origin, std::size_t bytes, std::size_t padded_bytes) {
    origin_ = static_cast<const std::byte*>(origin);
    bytes_ = bytes;
    std::fill(std::copy_n(origin_, bytes, data()), data() + padded_bytes, std::byte{0});
    return data();
  }
  std::byte* data() { return copy_.data(); }
  // The origin must be writable.
  void put_back() const { std::copy_n(copy_.data(), bytes_, const_cast<std::byte*>(origin_)); }

 private:
  alignas(64) std::array<std::byte, kLargestBlock * sizeof(float)> copy_;
  const std::byte* origin_ = nullptr;
  std::size_t bytes_ = 0;
};

class PaddedBlocks {
 public:
  Quantized fetch(const Quantized& origin, std::size_t count, std::size_t padded_count) {
    const BlockFormat& format = origin.format;
    const std::size_t size = width(format.dtype);
    return {format, codes_.fetch(origin.codes, count * size, padded_count * size),
            scales_.fetch(origin.scales, scale_bytes(format, count),
                          scale_bytes(format, padded_count))};
  }
  void put_back() const {
    codes_.put_back();
    scales_.put_back();
  }

 private:
  Padded codes_;
  Padded scales_;
};

}  // namespace mpx::detail
