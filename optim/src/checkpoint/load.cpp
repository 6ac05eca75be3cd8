#include "checkpoint/directory.hpp"
#include "checkpoint/restorer.hpp"
#include "cohort.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::string_view kLoad = "load_checkpoint";

// Collective. Rank 0 reads it for all, so that they cannot see different ones.
std::optional<Manifest> shared_manifest(std::string_view what, const Path& directory,
                                        const Communicator& comm) {
  std::optional<std::string> text;
  const Fault fault = attempt([&] {
    if (comm.rank() == 0) text = read_manifest_text(directory);
  });
  if (agree(comm, what, fault, {}, {text ? 1.0 : 0.0})[0][0] == 0) return std::nullopt;
  text = std::move(gather_texts(comm, text ? *text : std::string_view())[0]);
  std::optional<Manifest> manifest;
  agree(comm, what, attempt([&] {
          about([&] { return (directory / kManifestName).string(); },
                [&] { manifest = read_manifest(*text); });
        }));
  return manifest;
}

CheckpointInfo info_of(const Manifest& manifest, const Communicator& comm) {
  CheckpointInfo info{manifest.version, static_cast<int>(manifest.shards.size()),
                      manifest.scaler.has_value()};
  for (const StoredBuffer& buffer : manifest.buffers) {
    const std::optional<std::size_t> shard = shard_of(buffer, comm);
    info.buffers.push_back({buffer.name, buffer.dtype, buffer.per_rank, shard.has_value(),
                            shard ? buffer.counts[*shard] : 0});
  }
  for (const StoredParameter& parameter : manifest.parameters)
    info.parameters.push_back(parameter.name);
  return info;
}

CheckpointInfo load(const Path& directory, ShardedAdamW& adam, LossScaler* scaler,
                    std::span<const NamedBuffer> buffers) {
  const StandardFloatMode mode;
  Optimizer& optimizer = OptimizerAccess::optimizer(adam);
  const Cohort cohort(kLoad, optimizer, scaler);

  kernels_on(optimizer.comm.device()).wait_for_all();

  std::optional<Manifest> manifest;
  std::optional<Restorer> restorer;
  const auto verify = [&] {
    if (!manifest)
      throw Error(ErrorCode::file, "there is no checkpoint: " +
                                       (directory / kManifestName).string() + " does not exist");
    if (scaler != nullptr && !manifest->scaler) {
      throw Error(ErrorCode::mismatch,
                  directory.string() + ": the checkpoint has no scaler; load it without one");
    }
    check_buffers(buffers, optimizer.comm.device());
    restorer.emplace(directory, *manifest, optimizer, buffers).verify();
  };
  const Fault fault = cohort.in_group([&] {
    agree(optimizer.comm, kLoad, {},
          [&](Terms& terms) { terms.add_flag("whether there is a scaler", scaler != nullptr); });
    manifest = shared_manifest(kLoad, directory, optimizer.comm);
  });
  cohort.agree(fault ? fault : attempt(verify), [&](Terms& terms) {
    terms.about("the scaler saved in", "manifest.json");
    if (scaler != nullptr) manifest->scaler->describe(terms);
  });

  adam.discard();
  try {
    cohort.agree(attempt([&] { restorer->restore(); }));
    optimizer.gather_weights([](std::size_t /*parameter*/) { return true; }, {}).wait();
  } catch (const Error& error) {
    optimizer.damage = error.what();
    throw;
  }
  optimizer.damage.clear();
  if (scaler != nullptr) ScalerAccess::core(*scaler).restore(*manifest->scaler);
  return info_of(*manifest, optimizer.comm);
}

}  // namespace
}  // namespace detail

CheckpointInfo load_checkpoint(const std::filesystem::path& directory, ShardedAdamW& optimizer,
                               LossScaler& scaler, const std::vector<NamedBuffer>& buffers) {
  return detail::load(directory, optimizer, &scaler, buffers);
}

CheckpointInfo load_checkpoint(const std::filesystem::path& directory, ShardedAdamW& optimizer,
                               const std::vector<NamedBuffer>& buffers) {
  return detail::load(directory, optimizer, nullptr, buffers);
}

std::optional<CheckpointInfo> inspect_checkpoint(const std::filesystem::path& directory,
                                                 const Communicator& comm) {
  const detail::StandardFloatMode mode;
  const std::optional<detail::Manifest> manifest =
      detail::shared_manifest("inspect_checkpoint", directory, comm);
  if (!manifest) return std::nullopt;
  return detail::info_of(*manifest, comm);
}

}  // namespace mpx
