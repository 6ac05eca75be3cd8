#include <algorithm>

#include "checkpoint/directory.hpp"
#include "checkpoint/shard_file.hpp"
#include "optimizer.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "update.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::string_view kWhat = "save_checkpoint";

void describe(Terms& terms, std::span<const NamedBuffer> buffers) {
  terms.add("the number of buffers", static_cast<double>(buffers.size()));
  for (const auto& [name, buffer, per_rank] : buffers) {
    terms.add("the name of a buffer", name);
    terms.about("buffer", name);
    terms.add("the dtype", to_string(buffer.dtype));
    terms.add_flag("per_rank", per_rank);
    const std::span bytes(static_cast<const std::byte*>(buffer.data),
                          buffer.count * width(buffer.dtype));
    if (!per_rank) terms.add("without per_rank, the checksum", hex(checksum(bytes)));
    terms.about({});
  }
}

std::vector<TensorData> own_tensors(const Optimizer& optimizer,
                                    std::span<const NamedBuffer> buffers) {
  std::vector<TensorData> tensors;
  for (const Part& part : optimizer.shard.parts()) {
    const Holding* held = optimizer.shard.holding(part);
    if (held == nullptr) continue;
    const std::string& name = optimizer.parameters[part.parameter].name;
    refresh_master(*held);
    tensors.push_back({master_tensor(name, part), held->master});
    for (std::size_t i = 0; i < held->moment_count; ++i) {
      const auto& [format, codes, scales] = held->moments[i];
      tensors.push_back({codes_tensor(name, part, i, format), codes});
      if (is_scaled(format.dtype))
        tensors.push_back({scales_tensor(name, part, i, format), scales});
    }
  }
  for (const auto& [name, buffer, per_rank] : buffers) {
    if (per_rank || optimizer.comm.rank() == 0)
      tensors.push_back({buffer_tensor(name, buffer.dtype, buffer.count), buffer.data});
  }
  return tensors;
}

// Collective.
std::vector<StoredBuffer> stored_buffers(const Communicator& comm,
                                         std::span<const NamedBuffer> buffers) {
  std::vector<StoredBuffer> stored;
  for (const auto& [name, buffer, per_rank] : buffers) {
    stored.push_back({name, buffer.dtype, per_rank,
                      per_rank ? gather(comm, buffer.count) : std::vector{buffer.count}});
  }
  return stored;
}

std::vector<StoredParameter> stored_parameters(const Optimizer& optimizer) {
  std::vector<StoredParameter> stored;
  for (const Parameter& parameter : optimizer.parameters) {
    const std::span parts = optimizer.shard.parts_of(stored.size());
    stored.push_back({parameter.name,
                      parameter.value.count,
                      parameter.group,
                      parameter.state.value_or(optimizer.options.state),
                      optimizer.steps[stored.size()],
                      {parts.begin(), parts.end()}});
  }
  return stored;
}

// A manifest must never name a file that its own directory lacks.
void check_visible(const Path& directory, const StoredShard& shard, std::size_t rank) {
  const std::optional<File> file = File::find(directory / shard.file);
  if (file && file->size() == shard.bytes) return;
  throw Error(ErrorCode::file, (directory / shard.file).string() + " is not there as rank " +
                                   std::to_string(rank) +
                                   " wrote it; all ranks must see the same directory");
}

void save(const Path& directory, const Optimizer& optimizer, const LossScaler* scaler,
          std::span<const NamedBuffer> buffers) {
  const StandardFloatMode mode;
  const Communicator& comm = optimizer.comm;
  const Fault fault = attempt([&] {
    if (directory.empty()) refuse("the directory's name is empty");
    optimizer.check_whole();
    check_buffers(buffers);
  });
  Manifest manifest{optimizer.options, {}, {}, {}, {}};
  if (scaler != nullptr) manifest.scaler = ScalerAccess::core(*scaler).snapshot();
  agree(comm, kWhat, fault, [&](Terms& terms) {
    describe(terms, optimizer.options);
    describe(terms, buffers);
    terms.add_flag("whether there is a scaler", scaler != nullptr);
    if (manifest.scaler) manifest.scaler->describe(terms);
  });
  manifest.buffers = stored_buffers(comm, buffers);

  const bool first = comm.rank() == 0;
  const std::string id = gather_texts(comm, first ? new_save_id() : "")[0];
  std::optional<Transaction> transaction;
  agree(comm, kWhat, attempt([&] {
          if (first) transaction.emplace(directory, id);
        }));
  try {
    const Path path = directory / shard_name(id, comm.rank(), comm.size());
    std::string entry;
    agree(comm, kWhat, attempt([&] {
            entry = write_shard_entry(
                write_shard(path, own_tensors(optimizer, buffers), comm.rank(), comm.size()));
          }));
    const std::vector<std::string> entries = gather_texts(comm, entry);
    agree(comm, kWhat, attempt([&] {
            if (!first) return;
            for (const std::string& text : entries) {
              manifest.shards.push_back(read_shard_entry(text));
              check_visible(directory, manifest.shards.back(), manifest.shards.size() - 1);
            }
            manifest.parameters = stored_parameters(optimizer);
            transaction->commit(write_manifest(manifest));
          }));
  } catch (const Error&) {
    if (transaction) transaction->roll_back();
    throw;
  }
}

}  // namespace
}  // namespace detail

void save_checkpoint(const std::filesystem::path& directory, const ShardedAdamW& optimizer,
                     const LossScaler& scaler, const std::vector<NamedBuffer>& buffers) {
  detail::save(directory, detail::OptimizerAccess::optimizer(optimizer), &scaler, buffers);
}

void save_checkpoint(const std::filesystem::path& directory, const ShardedAdamW& optimizer,
                     const std::vector<NamedBuffer>& buffers) {
  detail::save(directory, detail::OptimizerAccess::optimizer(optimizer), nullptr, buffers);
}

}  // namespace mpx
