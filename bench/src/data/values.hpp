// The values of flags. Each parser throws an exception whose text says what would be right.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "oracle/problem.hpp"

namespace mpx::bench {

// In powers of 1024: 8, 64K, 1.5M, 1GB, 1GiB.
std::size_t parse_size(const std::string& text);

// A whole number from `least` to `most`, in decimal.
std::uint64_t parse_whole(const std::string& text, std::uint64_t least, std::uint64_t most);

// A finite number above `floor`.
double parse_above(const std::string& text, int floor);

// A time above zero: 30, 30s, 10m, 2h.
double parse_seconds(const std::string& text);

oracle::Collective parse_collective(const std::string& text);

// A dtype; or `native`, which is the input's type; or `fp8`, which is the input's type if that has
// 8 bits, and otherwise e4m3fn.
DType parse_accumulator(const std::string& text, DType input);

bool is_word(const std::string& text, const std::string& word);

}  // namespace mpx::bench
