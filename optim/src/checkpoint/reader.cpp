#include <cstring>
#include <numeric>
#include <sstream>

#include "checkpoint/catalog.hpp"
#include "checkpoint/directory.hpp"
#include "mpx/local.hpp"
#include "reduce/arguments.hpp"
#include "reduce/json_writer.hpp"

namespace mpx {
namespace detail {
namespace {

using Take = std::function<void(std::span<const std::byte>)>;

constexpr std::size_t kElementsAtATime = std::size_t{1} << 20;
constexpr std::size_t kWindowBytes = std::size_t{48} << 20;

Manifest manifest_in(const Path& directory) {
  const std::optional<std::string> text = read_manifest_text(directory);
  if (!text) no_checkpoint(directory);
  Manifest manifest;
  about([&] { return (directory / kManifestName).string(); },
        [&] { manifest = read_manifest(*text); });
  return manifest;
}

void read_buffer(ShardReader& reader, const StoredBuffer& buffer, const Take& take) {
  const Tensor tensor = buffer_tensor(buffer.name, buffer.dtype, buffer.counts[0]);
  const std::size_t size = width(buffer.dtype);
  const auto source = [&](std::size_t offset, std::span<std::byte> piece) {
    reader.read(0, tensor, offset / size, piece.size() / size, piece.data());
  };
  for_each_piece(source, tensor.bytes(), take);
}

// In the order in which they are stored.
void read_rounded(ShardReader& reader, const WeightSource& source, const Take& take) {
  const std::size_t total = source.parameter->count;
  std::vector<float> masters(std::min(kElementsAtATime, total));
  std::vector<std::byte> rounded(masters.size() * width(source.dtype));
  for (std::size_t first = 0; first < total; first += masters.size()) {
    const std::size_t count = std::min(masters.size(), total - first);
    reader.read_masters(*source.parameter, first, {masters.data(), count});
    convert(ConstBuffer{masters.data(), count}, Buffer{rounded.data(), count, source.dtype});
    take({rounded.data(), count * width(source.dtype)});
  }
}

// Transposes to row-major order. To bound memory, it rereads the parameter for each output window.
void read_reordered(ShardReader& reader, const WeightSource& source, const Take& take) {
  const std::vector shape = source.parameter->shape.value_or(std::vector{source.parameter->count});
  const std::size_t size = width(source.dtype);
  const std::size_t total = source.parameter->count * size;
  const std::vector fastest_first(source.axes.rbegin(), source.axes.rend());
  std::vector<std::size_t> strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), size, std::multiplies());
  for (std::size_t start = 0; start < total; start += kWindowBytes) {
    std::vector<std::byte> window(std::min(kWindowBytes, total - start));
    std::vector<std::size_t> position(shape.size());
    std::size_t place = 0;
    read_rounded(reader, source, [&](std::span<const std::byte> piece) {
      for (std::size_t at = 0; at < piece.size(); at += size) {
        if (place - start < window.size()) std::memcpy(&window[place - start], &piece[at], size);
        for (const std::size_t axis : fastest_first) {
          place += strides[axis];
          if (++position[axis] < shape[axis]) break;
          place -= std::exchange(position[axis], 0) * strides[axis];
        }
      }
    });
    take(window);
  }
}

// As in JSON, so that no name can pass for another line or move a terminal's cursor.
std::string in_quotes(std::string_view name) {
  JsonWriter json;
  json.value(name);
  return json.take();
}

}  // namespace
}  // namespace detail

using namespace detail;

struct CheckpointReader::Contents {
  Contents(const Path& directory, bool masters)
      : manifest(manifest_in(directory)),
        reader(directory, manifest.shards),
        catalog(catalog_of(manifest, reader, masters)) {
    // Open the files now, before a running job's next save can remove them.
    for (std::size_t shard = manifest.shards.size(); shard-- > 0;) reader.open(shard);
  }

  Manifest manifest;
  ShardReader reader;
  Catalog catalog;
};

CheckpointReader::CheckpointReader(const std::filesystem::path& directory, bool masters)
    : contents_(std::make_unique<Contents>(directory, masters)) {}

CheckpointReader::~CheckpointReader() = default;

std::span<const StoredWeights> CheckpointReader::weights() const {
  return contents_->catalog.weights;
}

void CheckpointReader::read(std::size_t index, const Take& take) {
  if (index >= weights().size()) reject("there is no tensor " + std::to_string(index));
  const WeightSource& source = contents_->catalog.sources[index];
  if (source.buffer != nullptr) return read_buffer(contents_->reader, *source.buffer, take);
  (source.axes.empty() ? read_rounded : read_reordered)(contents_->reader, source, take);
}

std::string CheckpointReader::summary() const {
  const Manifest& manifest = contents_->manifest;
  std::size_t elements = 0;
  for (const StoredParameter& parameter : manifest.parameters) elements += parameter.count;
  std::ostringstream text;
  text << "format version: " << manifest.version << "\nranks: " << manifest.shards.size()
       << "\ntrained: " << elements << " elements in " << manifest.parameters.size() << " tensors"
       << "\nloss scaler: " << (manifest.scaler ? "yes" : "no") << "\n";
  for (std::size_t i = 0; i < weights().size(); ++i) {
    const auto& [name, type, shape, bytes] = weights()[i];
    text << "tensor " << in_quotes(name) << ": " << type << " " << shape_text(shape);
    if (const StoredParameter* const trained = contents_->catalog.sources[i].parameter)
      text << ", " << trained->steps << " steps, " << to_string(trained->state) << " state";
    text << "\n";
  }
  for (const StoredBuffer& buffer : manifest.buffers) {
    if (std::ranges::count(contents_->catalog.sources, &buffer, &WeightSource::buffer) != 0)
      continue;
    text << "buffer " << in_quotes(buffer.name) << ": " << to_string(buffer.dtype) << " "
         << shape_text(buffer.counts) << (buffer.per_rank ? ", by rank\n" : "\n");
  }
  return text.str();
}

std::size_t CheckpointReader::verify() {
  const Manifest& manifest = contents_->manifest;
  const auto check = [&](std::size_t shard, const Tensor& tensor) {
    contents_->reader.read(shard, tensor, 0, tensor.count, nullptr);
  };
  for (const StoredParameter& parameter : manifest.parameters) {
    const auto [formats, count] = manifest.formats_of(parameter);
    for (const Part& part : parameter.parts) {
      check(part.owner, master_tensor(parameter.name, part));
      for (std::size_t i = 0; i < count; ++i) {
        check(part.owner, codes_tensor(parameter.name, part, i, formats[i]));
        if (is_scaled(formats[i].dtype))
          check(part.owner, scales_tensor(parameter.name, part, i, formats[i]));
      }
    }
  }
  for (const StoredBuffer& buffer : manifest.buffers) {
    for (std::size_t shard = 0; shard < buffer.counts.size(); ++shard)
      check(shard, buffer_tensor(buffer.name, buffer.dtype, buffer.counts[shard]));
  }
  std::size_t bytes = 0;
  for (const StoredShard& shard : manifest.shards) bytes += shard.bytes;
  return bytes;
}

void CheckpointReader::export_to(const std::filesystem::path& file) {
  if (!is_missing(file))
    throw Error(ErrorCode::file, file.string() + " exists; remove it, or name another file");
  // The widest first, so that a reader that maps the file finds every tensor aligned.
  std::vector<std::size_t> order(weights().size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t i) { return tensor_width(weights()[i].type); });
  TensorTable table;
  std::size_t offset = 0;
  for (const std::size_t index : order) {
    const auto& [name, type, shape, bytes] = weights()[index];
    table[name] = {type, bytes / tensor_width(type), offset, bytes, shape};
    offset += bytes;
  }
  const std::string header = write_header(table, {{"format", "pt"}});

  const Path draft = file.string() + "." + new_save_id() + ".part";
  File output = File::create(draft);
  try {
    output.append(std::as_bytes(std::span(header)));
    for (const std::size_t index : order)
      read(index, [&](std::span<const std::byte> piece) { output.append(piece); });
    output.sync_and_close();
    rename_file(draft, file);
  } catch (const std::exception&) {
    remove_file(draft);
    throw;
  }
}

}  // namespace mpx
