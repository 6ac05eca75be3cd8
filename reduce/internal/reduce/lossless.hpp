// Lossless packing of floats in host memory. It is told no type, and any bytes survive it.
//
// Each block of 1,024 bytes becomes four planes of 256, one for each byte of a 32-bit word. A sign
// first moves behind its mantissa, so that a bf16 or fp32 exponent is one byte. A plane is stored
//
//   raw     as the byte 8, and then its 256 bytes; or
//   coded   as a width k from 0 to 5, a top byte, k rows of 256 bits, and the escapes.
//
// The rows hold each byte's distance below the top, modulo 256. A distance of 2^k - 1 says that the
// byte is among the escapes. Sums of narrow floats end in zeros. Where most words of a block do,
// their low halves are mirrored, which makes those distances small too, and the block's first byte
// has its top bit set. What is left after the last block is copied. Every SIMD target writes the
// same.
#pragma once

#include <cstddef>
#include <span>

namespace mpx::detail {

inline constexpr std::size_t kPackedBlock = 1024;

// The most that packing makes of this many bytes.
constexpr std::size_t packed_bound(std::size_t bytes) { return bytes + bytes / kPackedBlock * 4; }

// Returns how many bytes it wrote.
std::size_t pack_losslessly(std::span<const std::byte> raw, std::byte* packed);

// Returns false unless `packed` is the whole code of as many bytes as `raw` has. Whatever it holds,
// nothing outside the two is touched.
[[nodiscard]] bool unpack_losslessly(std::span<const std::byte> packed, std::span<std::byte> raw);

}  // namespace mpx::detail
