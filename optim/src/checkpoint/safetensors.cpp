#include "optim/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "reduce/arguments.hpp"
#include "reduce/json.hpp"
#include "reduce/json_writer.hpp"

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
  TensorEntry entry{std::string(stored["dtype"].text()), 1};
  entry.shape = stored["shape"].wholes();
  for (const std::size_t extent : entry.shape) {
    if (__builtin_mul_overflow(entry.count, extent, &entry.count))
      stored.fail("has an impossible shape");
  }
  const std::vector<std::size_t> offsets = stored["data_offsets"].wholes();
  if (offsets.size() != 2) stored.fail("does not have two offsets");
  if (offsets[0] > offsets[1] || offsets[1] > data_bytes) stored.fail("lies outside the file");
  entry.offset = offsets[0];
  entry.bytes = offsets[1] - offsets[0];
  const std::size_t width = tensor_width(entry.type);
  if (width != 0 && (entry.count > data_bytes || entry.count * width != entry.bytes))
    stored.fail("has a shape that does not fit its offsets");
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
  return 0;
}

std::string write_header(const TensorTable& tensors,
                         const std::map<std::string, std::string>& metadata) {
  JsonWriter json;
  json.object([&] {
    json.key("__metadata__").object([&] {
      for (const auto& [key, value] : metadata) json.member(key, value);
    });
    for (const auto& named : tensors) {
      const TensorEntry& entry = named.second;
      json.key(named.first).object([&] {
        json.member("dtype", entry.type);
        json.member("shape", entry.shape);
        json.member("data_offsets", std::array{entry.offset, entry.offset + entry.bytes});
      });
    }
  });
  std::string header = std::string(kLengthBytes, '\0') + json.take();
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = header.size() - kLengthBytes;
  if (length > kLongestHeader) reject("one rank has more tensors than a safetensors file can list");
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
  const Document header(json);
  TensorTable tensors;
  for (const auto& [name, stored] : Field(header).members()) {
    if (name == "__metadata__") continue;
    tensors.insert_or_assign(std::string(name), read_entry(stored, data_bytes));
  }
  std::vector<std::pair<std::size_t, std::size_t>> extents;
  extents.reserve(tensors.size() + 1);
  for (const auto& [name, entry] : tensors)
    extents.emplace_back(entry.offset, entry.offset + entry.bytes);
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
