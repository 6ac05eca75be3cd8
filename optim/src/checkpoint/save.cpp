#include <utility>

#include "checkpoint/directory.hpp"
#include "checkpoint/shard_file.hpp"
#include "cohort.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "state_access.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::string_view kWhat = "save_checkpoint";

std::string checksums_of(const Buffer& buffer, const Device& device) {
  std::string text;
  for_each_piece(kernels_of(buffer, device), buffer.data, buffer.count * width(buffer.dtype),
                 [&](std::span<const std::byte> piece) { text += hex(checksum(piece)); });
  return hex(checksum(std::as_bytes(std::span(text))));
}

void describe(Terms& terms, std::span<const NamedBuffer> buffers, const Device& device) {
  terms.add("the number of buffers", static_cast<double>(buffers.size()));
  for (const auto& [name, buffer, per_rank] : buffers) {
    terms.add("the name of a buffer", name);
    terms.about("buffer", name);
    terms.add("the dtype", to_string(buffer.dtype));
    terms.add_flag("per_rank", per_rank);
    if (!per_rank) terms.add("without per_rank, the checksum", checksums_of(buffer, device));
    terms.about({});
  }
}

std::vector<TensorData> own_tensors(const Optimizer& optimizer,
                                    std::span<const NamedBuffer> buffers) {
  for (const Holding& part : optimizer.shard.holdings())
    optimizer.updater->refresh_master(part, {});
  optimizer.updater->flush();
  Kernels* const kernels = &optimizer.kernels();
  kernels->wait({});

  std::vector<TensorData> tensors;
  for (const Part& part : optimizer.shard.parts()) {
    const Holding* held = optimizer.shard.holding(part);
    if (held == nullptr) continue;
    const std::string& name = optimizer.parameters[part.parameter].name;

    tensors.push_back({master_tensor(name, part), held->master, kernels});
    for (std::size_t i = 0; i < held->moment_count; ++i) {
      const auto& [format, codes, scales] = held->moments[i];
      tensors.push_back({codes_tensor(name, part, i, format), codes, kernels});
      if (is_scaled(format.dtype))
        tensors.push_back({scales_tensor(name, part, i, format), scales, kernels});
    }
  }
  for (const auto& [name, buffer, per_rank] : buffers) {
    if (per_rank || optimizer.comm.rank() == 0)
      tensors.push_back({buffer_tensor(name, buffer.dtype, buffer.count), buffer.data,
                         &kernels_of(buffer, optimizer.comm.device())});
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

// One save, on one rank. Under a wider scaler, no group commits until all have written everything,
// and none deletes anything until all have committed.
class Save {
 public:
  Save(Path directory, const Optimizer& optimizer, const LossScaler* scaler,
       std::span<const NamedBuffer> buffers)
      : directory_(std::move(directory)),
        optimizer_(optimizer),
        comm_(optimizer.comm),
        cohort_(kWhat, optimizer, scaler),
        buffers_(buffers) {
    manifest_.options = optimizer.options;
    if (scaler != nullptr) manifest_.scaler = ScalerAccess::core(*scaler).snapshot();
  }

  void run() {
    const StandardFloatMode mode;
    // Should the last step fail on the device, the next agreement throws.
    kernels_on(comm_.device()).wait_for_all();
    cohort_.agree(cohort_.in_group([&] { begin(); }));
    const std::vector<std::string> ids = gather_texts(cohort_.comm(), transaction_ ? id_ : "");

    // After a timeout nothing is removed, since other ranks may have gone on to commit.
    const Fault fault = attempt([&] {
      cohort_.agree(attempt([&] { write_own_shard(); }));
      const std::vector<std::string> entries = gather_texts(comm_, entry_);
      on_first_ranks([&] {
        transaction_->check_alone(ids);
        transaction_->write_draft(complete_manifest(entries));
      });
    });
    if (fault) {
      remove_file(own_shard());
      if (transaction_) transaction_->roll_back();
      throw Error(*fault);
    }

    on_first_ranks([&] { transaction_->commit(); });
    on_first_ranks([&] {
      transaction_->remove_other_saves();
      transaction_.reset();
    });
  }

 private:
  void begin() {
    const Fault fault = attempt([&] {
      if (directory_.empty()) refuse("the directory's name is empty");
      optimizer_.check_whole();
      check_buffers(buffers_, comm_.device());
    });
    agree(comm_, kWhat, fault, [&](Terms& terms) {
      describe(terms, optimizer_.options);
      describe_edits(terms, optimizer_);
      describe(terms, buffers_, comm_.device());
      terms.add_flag("whether there is a scaler", manifest_.scaler.has_value());
      if (manifest_.scaler) manifest_.scaler->describe(terms);
    });
    manifest_.buffers = stored_buffers(comm_, buffers_);
    id_ = gather_texts(comm_, comm_.rank() == 0 ? new_save_id() : "")[0];
    agree(comm_, kWhat, attempt([&] {
            if (comm_.rank() == 0) transaction_.emplace(directory_, id_);
          }));
  }

  [[nodiscard]] Path own_shard() const {
    return directory_ / shard_name(id_, comm_.rank(), comm_.size());
  }

  void write_own_shard() {
    entry_ = write_shard_entry(
        write_shard(own_shard(), own_tensors(optimizer_, buffers_), comm_.rank(), comm_.size()));
  }

  std::string complete_manifest(const std::vector<std::string>& entries) {
    for (const std::string& entry : entries) {
      manifest_.shards.push_back(read_shard_entry(entry));
      check_visible(directory_, manifest_.shards.back(), manifest_.shards.size() - 1);
    }
    manifest_.parameters = stored_parameters(optimizer_);
    return write_manifest(manifest_);
  }

  // Collective. Runs `action` on the first rank of each group.
  void on_first_ranks(const std::function<void()>& action) const {
    cohort_.agree(comm_.rank() == 0 ? attempt(action) : Fault());
  }

  Path directory_;
  const Optimizer& optimizer_;
  const Communicator& comm_;
  Cohort cohort_;
  std::span<const NamedBuffer> buffers_;
  Manifest manifest_;
  std::string id_;
  std::string entry_;
  std::optional<Transaction> transaction_;
};

}  // namespace
}  // namespace detail

void save_checkpoint(const std::filesystem::path& directory, const ShardedAdamW& optimizer,
                     const LossScaler& scaler, const std::vector<NamedBuffer>& buffers) {
  detail::Save(directory, detail::OptimizerAccess::optimizer(optimizer), &scaler, buffers).run();
}

void save_checkpoint(const std::filesystem::path& directory, const ShardedAdamW& optimizer,
                     const std::vector<NamedBuffer>& buffers) {
  detail::Save(directory, detail::OptimizerAccess::optimizer(optimizer), nullptr, buffers).run();
}

}  // namespace mpx
