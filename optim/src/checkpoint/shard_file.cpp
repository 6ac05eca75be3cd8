#include "checkpoint/shard_file.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "reduce/arguments.hpp"
#include "state/formats.hpp"
#include "state/options.hpp"

namespace mpx::detail {
namespace {

// PyTorch's names.
constexpr std::array<std::string_view, 3> kMomentNames = {"exp_avg", "exp_avg_sq",
                                                          "max_exp_avg_sq"};

std::string part_name(std::string kind, std::string_view parameter, const Part& part) {
  return kind.append("/").append(std::to_string(part.first)).append("/").append(parameter);
}

// Calls visit(piece) for each, and returns their checksums.
template <class Visit>
Checksums by_pieces(const ByteSource& source, std::size_t bytes, Visit&& visit) {
  Checksums checksums;
  for_each_piece(source, bytes, [&](std::span<const std::byte> piece) {
    checksums.push_back(checksum(piece));
    visit(piece);
  });
  return checksums;
}

// Gathers small writes into large ones.
class Appender {
 public:
  explicit Appender(File& file) : file_(file) {}

  void operator()(std::span<const std::byte> bytes) {
    if (pending_.size() + bytes.size() >= kPieceBytes) flush();
    if (bytes.size() == kPieceBytes) return file_.append(bytes);
    pending_.insert(pending_.end(), bytes.begin(), bytes.end());
  }
  void flush() {
    file_.append(pending_);
    pending_.clear();
  }

 private:
  File& file_;
  std::vector<std::byte> pending_;
};

TensorTable read_table(const File& file, const StoredShard& shard) {
  const std::size_t length =
      read_header_length(file.read_text(0, std::min(kLengthBytes, shard.bytes)), shard.bytes);
  const bool fits = kLengthBytes + length == shard.header_bytes;
  const std::string header = fits ? file.read_text(0, shard.header_bytes) : "";
  if (!fits ||
      by_pieces(bytes_at(header.data()), header.size(), [](auto /*piece*/) {}) != shard.header) {
    bad_format(
        "its header is not the one that the manifest knows: the file was altered, or is from "
        "another save");
  }
  return read_header(std::string_view(header).substr(kLengthBytes),
                     shard.bytes - shard.header_bytes);
}

// Runs `read`, and puts the file's name in front of a fault in its contents.
template <class Read>
void within(const File& file, const Read& read) {
  try {
    read();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::format) throw;
    bad_format(file.path().string() + ": " + error.what());
  }
}

}  // namespace

Tensor master_tensor(std::string_view parameter, const Part& part) {
  return {part_name("master", parameter, part), tensor_type(DType::fp32), part.count};
}

Tensor codes_tensor(std::string_view parameter, const Part& part, std::size_t moment,
                    const BlockFormat& format) {
  return {part_name(std::string(kMomentNames.at(moment)), parameter, part),
          is_adaptive(format.dtype) && moment == kFirst ? "I8" : tensor_type(format.dtype),
          part.count};
}

Tensor scales_tensor(std::string_view parameter, const Part& part, std::size_t moment,
                     const BlockFormat& format) {
  const DType word = is_adaptive(format.dtype) && moment == kSecond ? DType::int32 : DType::fp32;
  return {part_name(std::string(kMomentNames.at(moment)) + "_scale", parameter, part),
          format.scale == BlockScale::amax ? tensor_type(word) : kMxScaleType,
          blocks_in(format, part.count)};
}

Tensor buffer_tensor(std::string_view name, DType dtype, std::size_t count) {
  return {"buffer/" + std::string(name), tensor_type(dtype), count};
}

ByteSource bytes_at(const void* data, Kernels& kernels) {
  return [data, &kernels](std::size_t offset, std::span<std::byte> piece) {
    kernels.download(piece.data(), static_cast<const std::byte*>(data) + offset, piece.size());
  };
}

void for_each_piece(const ByteSource& source, std::size_t bytes,
                    const std::function<void(std::span<const std::byte>)>& visit) {
  std::vector<std::byte> room(std::min(kPieceBytes, bytes));
  for (std::size_t at = 0; at < bytes; at += kPieceBytes) {
    const std::span piece(room.data(), std::min(kPieceBytes, bytes - at));
    source(at, piece);
    visit(piece);
  }
}

void check_buffers(std::span<const NamedBuffer> buffers, const Device& device) {
  std::set<std::string_view> names;
  for (const NamedBuffer& named : buffers) {
    check_name(named.name, "buffer");
    check_buffer(named.buffer, "buffer '" + named.name + "'");
    if (named.buffer.memory == Memory::device)
      Place({}, device).add(named.buffer, "buffer '" + named.name + "'");
    if (!names.insert(named.name).second) reject("two buffers are named '" + named.name + "'");
  }
}

StoredShard write_shard(const Path& path, std::vector<TensorData> tensors, int rank, int ranks) {
  // The widest first, so that a reader that maps the file finds every tensor aligned.
  std::sort(tensors.begin(), tensors.end(), [](const TensorData& a, const TensorData& b) {
    const std::size_t first = tensor_width(a.tensor.type);
    const std::size_t second = tensor_width(b.tensor.type);
    return first != second ? first > second : a.tensor.name < b.tensor.name;
  });
  StoredShard shard{path.filename()};
  TensorTable table;
  for (const auto& [tensor, source] : tensors) {
    table[tensor.name] = {
        std::string(tensor.type), tensor.count, shard.bytes, tensor.bytes(), {tensor.count}};
    shard.bytes += tensor.bytes();
  }
  // The file's own name makes the header of every save different.
  const std::string header = write_header(table, {{"mpx_file", shard.file},
                                                  {"mpx_rank", std::to_string(rank)},
                                                  {"mpx_ranks", std::to_string(ranks)}});
  shard.header_bytes = header.size();
  shard.bytes += header.size();

  File file = File::create(path);
  Appender append(file);
  shard.header = by_pieces(bytes_at(header.data()), header.size(), append);
  for (const auto& [tensor, source] : tensors) {
    shard.tensors[tensor.name] = by_pieces(source, tensor.bytes(), append);
  }
  append.flush();
  file.sync_and_close();
  return shard;
}

ShardReader::ShardReader(Path directory, std::span<const StoredShard> shards)
    : directory_(std::move(directory)), shards_(shards), tables_(shards.size()) {}

void ShardReader::open(std::size_t shard) {
  if (files_.contains(shard)) return;
  if (files_.size() == kMostOpen) files_.erase(files_.begin());
  const StoredShard& stored = shards_[shard];
  File file = File::open(directory_ / stored.file);
  within(file, [&] {
    if (file.size() != stored.bytes) {
      bad_format("it has " + std::to_string(file.size()) + " bytes, but the manifest says " +
                 std::to_string(stored.bytes));
    }
    if (!tables_[shard]) tables_[shard] = read_table(file, stored);
  });
  files_.emplace(shard, std::move(file));
}

void ShardReader::read(std::size_t shard, const Tensor& tensor, std::size_t first,
                       std::size_t count, void* to, Kernels& kernels) {
  open(shard);
  const StoredShard& stored = shards_[shard];
  const File& file = files_.at(shard);
  within(file, [&] {
    const auto entry = tables_[shard]->find(tensor.name);
    const auto checksums = stored.tensors.find(tensor.name);
    if (entry == tables_[shard]->end() || entry->second.type != tensor.type ||
        entry->second.count != tensor.count || checksums == stored.tensors.end() ||
        checksums->second.size() != (tensor.bytes() + kPieceBytes - 1) / kPieceBytes) {
      bad_format("it does not have tensor '" + tensor.name + "' as the manifest describes it");
    }
    const std::size_t begin = first * tensor_width(tensor.type);
    const std::size_t end = begin + count * tensor_width(tensor.type);
    for (std::size_t at = begin / kPieceBytes * kPieceBytes; at < end; at += kPieceBytes) {
      const std::size_t bytes = std::min(kPieceBytes, tensor.bytes() - at);
      piece_.resize(std::max(piece_.size(), bytes));
      const std::span piece(piece_.data(), bytes);
      file.read(stored.header_bytes + entry->second.offset + at, piece);
      if (checksum(piece) != checksums->second[at / kPieceBytes]) {
        bad_format("tensor '" + tensor.name + "' fails its checksum from byte " +
                   std::to_string(at) + ", so the file was altered");
      }
      const std::size_t from = std::max(at, begin);
      if (to != nullptr)
        kernels.upload(static_cast<std::byte*>(to) + (from - begin), &piece[from - at],
                       std::min(end, at + bytes) - from);
    }
  });
}

void ShardReader::read_masters(const StoredParameter& parameter, std::size_t begin,
                               std::span<float> to) {
  for_each_overlap(parameter, begin, begin + to.size(),
                   [&](const Part& stored, std::size_t first, std::size_t count) {
                     read(stored.owner, master_tensor(parameter.name, stored), first - stored.first,
                          count, &to[first - begin]);
                   });
}

}  // namespace mpx::detail
