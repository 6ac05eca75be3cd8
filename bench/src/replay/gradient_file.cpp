#include "replay/gradient_file.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <utility>

#include "mpx/mpx.hpp"

namespace mpx::bench {
namespace {

using detail::kLengthBytes;

// mpx has no such dtype, so it is decoded here.
constexpr std::string_view kE5m2Fnuz = "F8_E5M2FNUZ";

// The bias is 16, there is no inf, and the code of -0 is NaN.
double e5m2fnuz_value(std::byte code) {
  const int bits = std::to_integer<int>(code);
  if (bits == 0x80) return NAN;
  const int exponent = bits >> 2 & 31;
  const int significand = (bits & 3) + (exponent != 0 ? 4 : 0);
  return std::ldexp(bits < 0x80 ? significand : -significand, std::max(exponent, 1) - 18);
}

// What a file seems to be, from its first bytes. A header's length may start like any of them.
std::string other_format(std::string_view start) {
  constexpr std::array<std::pair<std::string_view, const char*>, 9> kSignatures = {{
      {"PK\3\4", "a zip archive, as torch.save and numpy.savez write"},
      {"\x93NUMPY", "a .npy file"},
      {"\x80\2", "a pickle"},
      {"\x80\3", "a pickle"},
      {"\x80\4", "a pickle"},
      {"\x80\5", "a pickle"},
      {"\x1F\x8B", "compressed with gzip"},
      {"\x89HDF", "an HDF5 file"},
      {"version ", "a Git LFS pointer"},
  }};
  for (const auto& [signature, name] : kSignatures) {
    if (start.starts_with(signature)) return name;
  }
  return {};
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    std::array<char, 5> escape{c};
    if (static_cast<unsigned char>(c) < ' ' || c == '\x7F')
      std::snprintf(escape.data(), escape.size(), "\\x%02x", static_cast<unsigned char>(c));
    shown += c == '\n' ? "\\n" : escape.data();
  }
  return shown;
}

GradientFile::GradientFile(const std::string& path) : file_(detail::File::open(path)) {
  const std::size_t size = file_.size();
  const std::string start = file_.read_text(0, std::min(kLengthBytes, size));
  try {
    const std::size_t length = detail::read_header_length(start, size);
    data_start_ = kLengthBytes + length;
    tensors_ = detail::read_header(file_.read_text(kLengthBytes, length), size - data_start_);
  } catch (const Error& error) {
    const std::string format = data_start_ == 0 ? other_format(start) : "";
    throw Error(
        error.code(),
        path + (format.empty() ? " is not a whole safetensors file: " + printable(error.what())
                               : " is " + format + "; save the gradients with safetensors"));
  }
  const auto odd = std::ranges::find_if(tensors_, [](const auto& named) {
    const auto& tensor = named.second;
    const bool whole =
        tensor.type == "BOOL" || tensor.type.starts_with('I') || tensor.type.starts_with('U');
    return !whole && !holds_floats(tensor);
  });
  if (odd == tensors_.end()) return;
  throw Error(ErrorCode::format, path + ": tensor '" + printable(odd->first) + "' has the type " +
                                     printable(odd->second.type) +
                                     ", which mpx cannot sum; convert it to F32");
}

bool GradientFile::holds_floats(const detail::TensorEntry& tensor) {
  const std::optional<DType> dtype = detail::tensor_dtype(tensor.type);
  return tensor.type == "F64" || tensor.type == kE5m2Fnuz || (dtype && is_float(*dtype));
}

void GradientFile::read(const detail::TensorEntry& tensor, std::size_t first,
                        std::span<double> values) {
  const std::size_t width = detail::tensor_width(tensor.type);
  const std::size_t offset = data_start_ + tensor.offset + first * width;
  if (width == sizeof(double)) return file_.read(offset, std::as_writable_bytes(values));
  stored_.resize(values.size());
  widened_.resize(values.size());
  const std::span bytes = std::as_writable_bytes(std::span(stored_)).first(values.size() * width);
  file_.read(offset, bytes);
  if (tensor.type == kE5m2Fnuz) {
    std::ranges::transform(bytes, values.begin(), e5m2fnuz_value);
    return;
  }
  convert({stored_.data(), values.size(), detail::tensor_dtype(tensor.type).value()},
          {widened_.data(), values.size()});
  std::ranges::copy(widened_, values.begin());
}

}  // namespace mpx::bench
