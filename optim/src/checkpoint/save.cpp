#include <utility>

#include "checkpoint/directory.hpp"
#include "checkpoint/shard_file.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/runtime/profiler.hpp"
#include "state/access.hpp"
#include "state/values.hpp"
#include "step/group.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::string_view kWhat = "save_checkpoint";

std::string checksums_of(const Buffer& buffer, const Device& device) {
  std::string text;
  for_each_piece(bytes_at(buffer.data, kernels_of(buffer, device)),
                 buffer.count * width(buffer.dtype),
                 [&](std::span<const std::byte> piece) { text += hex(checksum(piece)); });
  return hex(checksum(std::as_bytes(std::span(text))));
}

void describe(Fingerprint& fingerprint, std::span<const NamedBuffer> buffers,
              const Device& device) {
  fingerprint.add("the number of buffers", buffers.size());
  for (const auto& [name, buffer, per_rank] : buffers) {
    fingerprint.add("the name of a buffer", name);
    fingerprint.about("buffer", name);
    fingerprint.add("the dtype", buffer.dtype);
    fingerprint.add("per_rank", per_rank);
    if (!per_rank) fingerprint.add("without per_rank, the checksum", checksums_of(buffer, device));
    fingerprint.about({});
  }
}

std::vector<TensorData> own_tensors(const Optimizer& optimizer,
                                    std::span<const NamedBuffer> buffers) {
  for (const Holding& part : optimizer.shard.holdings())
    optimizer.updater->refresh_master(part, {});
  optimizer.updater->flush();
  Kernels& kernels = optimizer.kernels();
  kernels.wait({});

  std::vector<TensorData> tensors;
  for (const Part& part : optimizer.shard.parts()) {
    const Holding* held = optimizer.shard.holding(part);
    if (held == nullptr) continue;
    const std::string& name = optimizer.parameters[part.parameter].name;

    const auto masters = [held, &kernels](std::size_t offset, std::span<std::byte> piece) {
      load_masters(held->slice(offset / sizeof(float), piece.size() / sizeof(float)),
                   reinterpret_cast<float*>(piece.data()), kernels);
    };
    tensors.push_back({master_tensor(name, part), masters});
    for (std::size_t i = 0; i < held->moment_count; ++i) {
      const auto& [format, codes, scales] = held->moments[i];
      tensors.push_back({codes_tensor(name, part, i, format), bytes_at(codes, kernels)});
      if (is_scaled(format.dtype))
        tensors.push_back({scales_tensor(name, part, i, format), bytes_at(scales, kernels)});
    }
  }
  for (const auto& [name, buffer, per_rank] : buffers) {
    if (per_rank || optimizer.comm.rank() == 0)
      tensors.push_back({buffer_tensor(name, buffer.dtype, buffer.count),
                         bytes_at(buffer.data, kernels_of(buffer, optimizer.comm.device()))});
  }
  return tensors;
}

std::vector<StoredParameter> stored_parameters(const Optimizer& optimizer) {
  const std::vector<std::int64_t>& steps = optimizer.steps.read();
  std::vector<StoredParameter> stored;
  for (const Parameter& parameter : optimizer.parameters) {
    const std::span parts = optimizer.shard.parts_of(stored.size());
    StoredParameter& entry = stored.emplace_back();
    entry.name = parameter.name;
    entry.count = parameter.value.count;
    entry.group = parameter.group;
    entry.state = parameter.state.value_or(optimizer.options.state);
    entry.steps = steps[stored.size() - 1];
    entry.parts.assign(parts.begin(), parts.end());
    entry.dtype = parameter.value.dtype;
    entry.shape = parameter.shape;
  }
  return stored;
}

// A manifest must never name a file that its own directory lacks.
void check_visible(const Path& directory, const StoredShard& shard, std::size_t rank) {
  look_again(directory / shard.file);
  const std::optional<File> file = File::find(directory / shard.file);
  if (file && file->size() == shard.bytes) return;
  throw Error(ErrorCode::file, (directory / shard.file).string() + " is not there as rank " +
                                   std::to_string(rank) +
                                   " wrote it; all ranks must see the same directory");
}

// One save, on one rank. If the scaler spans several optimizers, none commits until all have
// written everything, and none deletes anything until all have committed.
class Save {
 public:
  Save(Path directory, const Optimizer& optimizer, const LossScaler* scaler,
       std::span<const NamedBuffer> buffers)
      : directory_(std::move(directory)),
        optimizer_(optimizer),
        comm_(optimizer.comm),
        step_group_(kWhat, optimizer, scaler),
        buffers_(buffers) {
    manifest_.options = optimizer.options;
    if (scaler != nullptr) manifest_.scaler = ScalerAccess::core(*scaler).snapshot();
  }

  void run() {
    const ProfiledRange range("mpx::save_checkpoint");
    const StandardFloatMode mode;
    // Should the last step fail on the device, the next agreement throws.
    kernels_on(comm_.device()).wait_for_all();
    try {
      prepare();
    } catch (const std::exception&) {
      // No rank can have committed, since this one has not come to the next agreement.
      attempt([this] {
        if (!id_.empty()) remove_file(own_shard());
        if (transaction_) transaction_->roll_back();
      });
      throw;
    }
    step_group_.agree({}, [](Fingerprint& fingerprint) {
      fingerprint.add("the part of the save", "the commit");
    });
    on_first_ranks([&] { transaction_->commit(); });
    on_first_ranks([&] { transaction_->remove_earlier_saves(); });
  }

 private:
  // All that comes before the commit.
  void prepare() {
    step_group_.agree(step_group_.in_optimizer([&] { begin(); }));
    const std::vector<std::string> ids =
        gather_texts(step_group_.comm(), kWhat, transaction_ ? id_ : "");
    on_first_ranks([&] { transaction_->check_alone(ids); });
    std::string report;
    step_group_.agree(attempt([&] { report = write_own_shard(); }));
    std::vector<std::string> reports;
    step_group_.agree(
        step_group_.in_optimizer([&] { reports = gather_texts(comm_, kWhat, report); }));
    on_first_ranks([&] {
      try {
        transaction_->write_draft(complete_manifest(reports));
      } catch (const Error&) {
        transaction_->check_not_overtaken();
        throw;
      }
    });
  }

  void begin() {
    const Fault fault = attempt([&] {
      if (directory_.empty()) reject("the directory's name is empty");
      optimizer_.check_whole();
      check_buffers(buffers_, comm_.device());
    });
    const auto describe_save = [&](Fingerprint& fingerprint) {
      describe(fingerprint, optimizer_);
      describe(fingerprint, buffers_, comm_.device());
      fingerprint.add("whether there is a scaler", manifest_.scaler.has_value());
      if (manifest_.scaler) manifest_.scaler->describe(fingerprint);
    };
    agree(comm_, {kWhat, fault, describe_save, step_group_.is_wider()});
    optimizer_.compare_weights({kWhat}, {});
    id_ = gather_texts(comm_, kWhat, comm_.rank() == 0 ? new_save_id() : "")[0];
    agree(comm_, {kWhat, attempt([&] {
                    if (comm_.rank() == 0) transaction_.emplace(directory_, id_);
                  })});
  }

  [[nodiscard]] Path own_shard() const {
    return directory_ / shard_name(id_, comm_.rank(), comm_.size());
  }

  // Returns this rank's report.
  [[nodiscard]] std::string write_own_shard() const {
    ShardReport report;
    report.shard =
        write_shard(own_shard(), own_tensors(optimizer_, buffers_), comm_.rank(), comm_.size());
    for (const NamedBuffer& named : buffers_) report.buffer_counts.push_back(named.buffer.count);
    return write_report(report);
  }

  std::string complete_manifest(const std::vector<std::string>& reports) {
    for (const auto& [name, buffer, per_rank] : buffers_)
      manifest_.buffers.push_back({name, buffer.dtype, per_rank});
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      ShardReport report = read_report(reports[rank]);
      check_visible(directory_, report.shard, rank);
      manifest_.shards.push_back(std::move(report.shard));
      for (std::size_t i = 0; i < buffers_.size(); ++i) {
        if (rank == 0 || buffers_[i].per_rank)
          manifest_.buffers[i].counts.push_back(report.buffer_counts.at(i));
      }
    }
    manifest_.parameters = stored_parameters(optimizer_);
    return write_manifest(manifest_);
  }

  // Collective. Runs `action` on the first rank of each group.
  void on_first_ranks(const std::function<void()>& action) const {
    step_group_.agree(comm_.rank() == 0 ? attempt(action) : Fault());
  }

  Path directory_;
  const Optimizer& optimizer_;
  const Communicator& comm_;
  StepGroup step_group_;
  std::span<const NamedBuffer> buffers_;
  Manifest manifest_;
  std::string id_;
  std::optional<Transaction> transaction_;
};

void save(const Path& directory, const ShardedAdamW& adam, const LossScaler* scaler,
          std::span<const NamedBuffer> buffers) {
  const Optimizer& optimizer = OptimizerAccess::optimizer(adam);
  try {
    Save(directory, optimizer, scaler, buffers).run();
  } catch (const std::exception&) {
    fail_collectively(kWhat, optimizer.comm, comm_of(scaler));
  }
}

}  // namespace
}  // namespace detail

void save_checkpoint(const std::filesystem::path& directory, const ShardedAdamW& optimizer,
                     const LossScaler& scaler, const std::vector<NamedBuffer>& buffers) {
  detail::save(directory, optimizer, &scaler, buffers);
}

void save_checkpoint(const std::filesystem::path& directory, const ShardedAdamW& optimizer,
                     const std::vector<NamedBuffer>& buffers) {
  detail::save(directory, optimizer, nullptr, buffers);
}

}  // namespace mpx
