// The header of a safetensors file: its length in 8 bytes, then JSON. The data follows, with no
// holes. The readers throw an Error with the code `format`.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "mpx/dtype.hpp"

namespace mpx::detail {

inline constexpr std::size_t kLengthBytes = 8;
inline constexpr std::string_view kMxScaleType = "F8_E8M0";

// The safetensors name of a type. Types that the format lacks are `U8`, and so is e4m3fnuz, which
// older readers do not know.
std::string_view tensor_type(DType dtype);
// nullopt for a type that mpx does not have.
std::optional<DType> tensor_dtype(std::string_view type);
// 0 for a type that is unknown, or is not whole bytes.
std::size_t tensor_width(std::string_view type);

struct TensorEntry {
  std::string type;
  std::size_t count = 0;
  std::size_t offset = 0;  // Within the data.
  std::size_t bytes = 0;
  std::vector<std::size_t> shape = {};
};
using TensorTable = std::map<std::string, TensorEntry, std::less<>>;

// The length and the JSON, padded to 8 bytes.
std::string write_header(const TensorTable& tensors,
                         const std::map<std::string, std::string>& metadata);

// The JSON's length, from the first bytes of a file of `file_bytes`.
std::size_t read_header_length(std::string_view start, std::size_t file_bytes);

TensorTable read_header(std::string_view json, std::size_t data_bytes);

}  // namespace mpx::detail
