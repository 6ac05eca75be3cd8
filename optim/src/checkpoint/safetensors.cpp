#include "optim/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "reduce/arguments.hpp"
#include "scaler/json.hpp"

namespace mpx::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "stored numbers are little-endian");

constexpr std::size_t kLongestHeader = 100'000'000;

constexpr std::array<std::pair<std::string_view, DType>, 8> kTypes = {
    {{"F32", DType::fp32},
     {"F16", DType::fp16},
     {"BF16", DType::bf16},
     {"F8_E4M3", DType::e4m3fn},
     {"F8_E5M2", DType::e5m2},
     {"I32", DType::int32},
     {"U8", DType::uint8},
     {kMxScaleType, DType::uint8}}};

// The format's other types of whole bytes, with their widths.
constexpr std::array<std::pair<std::string_view, std::size_t>, 10> kForeignTypes = {
    {{"BOOL", 1},
     {"I8", 1},
     {"F8_E5M2FNUZ", 1},
     {"I16", 2},
     {"U16", 2},
     {"U32", 4},
     {"I64", 8},
     {"U64", 8},
     {"F64", 8},
     {"C64", 8}}};

TensorEntry read_entry(const Field& stored, std::size_t data_bytes) {
  TensorEntry entry{stored["dtype"].text(), 1};
  for (const Field& extent : stored["shape"].items()) {
    if (__builtin_mul_overflow(entry.count, entry.shape.emplace_back(extent.whole()), &entry.count))
      stored.fail("has an impossible shape");
  }
  const std::vector<Field> offsets = stored["data_offsets"].items();
  if (offsets.size() != 2) stored.fail("does not have two offsets");
  entry.offset = offsets[0].whole();
  const std::size_t end = offsets[1].whole();
  if (entry.offset > end || end > data_bytes) stored.fail("lies outside the file");
  if (entry.count > data_bytes || entry.count * tensor_width(entry.type) != end - entry.offset) {
    stored.fail("has a shape that does not fit its offsets");
  }
  return entry;
}

}  // namespace

std::string_view tensor_type(DType dtype) {
  for (const auto& [name, known] : kTypes) {
    if (known == dtype) return name;
  }
  return "U8";
}

std::optional<DType> tensor_dtype(std::string_view type) {
  for (const auto& [name, dtype] : kTypes) {
    if (name == type) return dtype;
  }
  return type == "F8_E4M3FNUZ" ? std::optional(DType::e4m3fnuz) : std::nullopt;
}

std::size_t tensor_width(std::string_view type) {
  if (const std::optional<DType> dtype = tensor_dtype(type)) return size_of(*dtype);
  for (const auto& [name, bytes] : kForeignTypes) {
    if (name == type) return bytes;
  }
  bad_format("a tensor has the type '" + std::string(type.substr(0, 32)) +
             "', which mpx does not read");
}

std::string write_header(const TensorTable& tensors,
                         const std::map<std::string, std::string>& metadata) {
  std::string header(kLengthBytes, '\0');
  header += "{\"__metadata__\":" + Json(metadata).dump();
  for (const auto& [name, entry] : tensors) {
    const Json value = {
        {"dtype", entry.type},
        {"shape", {entry.count}},
        {"data_offsets", {entry.offset, entry.offset + entry.count * tensor_width(entry.type)}}};
    header += "," + Json(name).dump() + ":" + value.dump();
  }
  header += "}";
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = header.size() - kLengthBytes;
  if (length > kLongestHeader) refuse("one rank has more tensors than a safetensors file can list");
  std::memcpy(header.data(), &length, kLengthBytes);
  return header;
}

std::size_t read_header_length(std::string_view start, std::size_t file_bytes) {
  if (start.size() < kLengthBytes || file_bytes < kLengthBytes)
    bad_format("it is too short to have a header");
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length <= std::min(kLongestHeader, file_bytes - kLengthBytes)) return length;
  bad_format("its header claims " + std::to_string(length) +
             " bytes, which is more than the file or the format allows");
}

TensorTable read_header(std::string_view json, std::size_t data_bytes) {
  const Json header = parse_json(json);
  TensorTable tensors;
  std::vector<std::pair<std::size_t, std::size_t>> extents;
  for (const auto& [name, stored] : Field(header).members()) {
    if (name == "__metadata__") continue;
    const TensorEntry& entry = tensors[name] = read_entry(stored, data_bytes);
    extents.emplace_back(entry.offset, entry.offset + entry.count * tensor_width(entry.type));
  }
  std::sort(extents.begin(), extents.end());
  extents.emplace_back(data_bytes, data_bytes);
  std::size_t covered = 0;
  for (const auto& [begin, end] : extents) {
    if (begin != covered)
      bad_format("its tensors overlap or leave a hole, at byte " + std::to_string(covered) +
                 " of the data");
    covered = end;
  }
  return tensors;
}

}  // namespace mpx::detail
