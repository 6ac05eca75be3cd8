#include <algorithm>

#include "checkpoint/directory.hpp"
#include "checkpoint/restorer.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "step/group.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::string_view kLoad = "load_checkpoint";
constexpr std::string_view kInspect = "inspect_checkpoint";

// The manifest of a directory that another job may be saving to.
class ManifestSource {
 public:
  ManifestSource(std::string_view what, const Path& directory, const Communicator& comm)
      : what_(what), directory_(directory), comm_(comm) {}

  // Collective. Rank 0 reads it for all, so that they cannot see different ones.
  std::optional<Manifest> read() {
    text_.reset();
    const Fault fault = attempt([&] { text_ = text_now(); });
    if (agree(comm_, {what_, fault}, int{text_.has_value()})[0] == 0) return std::nullopt;
    const std::vector<std::string> texts =
        gather_texts(comm_, what_, text_ ? *text_ : std::string_view());
    std::optional<Manifest> manifest;
    agree(comm_, {what_, attempt([&] {
                    about([&] { return (directory_ / kManifestName).string(); },
                          [&] { manifest = read_manifest(texts[0]); });
                  })});
    return manifest;
  }

  // Collective over `ranks`. Runs `action`, which calls read() and throws on all ranks or on none.
  // If it fails and a manifest has been replaced meanwhile, it runs again.
  void use(const Communicator& ranks, const std::function<void()>& action) const {
    constexpr int kMostTries = 100;
    for (int tries = 1;; ++tries) {
      const Fault fault = attempt_together(ranks, action);
      if (!fault) return;
      if (tries == kMostTries || fault->code() == ErrorCode::system) throw Error(*fault);
      bool replaced = false;
      attempt([&] { replaced = text_now() != text_; });
      if (std::ranges::max(agree(ranks, {what_}, int{replaced})) == 0) throw Error(*fault);
    }
  }

 private:
  [[nodiscard]] std::optional<std::string> text_now() const {
    return comm_.rank() == 0 ? read_manifest_text(directory_) : std::nullopt;
  }

  std::string_view what_;
  const Path& directory_;
  const Communicator& comm_;
  std::optional<std::string> text_;  // On rank 0, as it was last read.
};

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
  info.id = save_id_of(manifest.shards[0].file);
  return info;
}

// One try. It throws on all ranks of the step group or on none.
CheckpointInfo load_once(const Path& directory, ManifestSource& source, const StepGroup& group,
                         ShardedAdamW& adam, LossScaler* scaler,
                         std::span<const NamedBuffer> buffers) {
  Optimizer& optimizer = OptimizerAccess::optimizer(adam);
  std::optional<Manifest> manifest;
  std::optional<Restorer> restorer;
  CheckpointInfo info;
  const auto verify = [&] {
    if (!manifest) no_checkpoint(directory);
    if (scaler != nullptr && !manifest->scaler) {
      throw Error(ErrorCode::mismatch,
                  directory.string() + ": the checkpoint has no scaler; load it without one");
    }
    check_buffers(buffers, optimizer.comm.device());
    restorer.emplace(directory, *manifest, optimizer, buffers).verify();
    info = info_of(*manifest, optimizer.comm);
  };
  const Fault fault = group.in_optimizer([&] { manifest = source.read(); });
  group.agree(fault ? fault : attempt(verify), [&](Fingerprint& fingerprint) {
    fingerprint.about("the scaler saved in", "manifest.json");
    if (scaler != nullptr) manifest->scaler->describe(fingerprint);
  });

  adam.discard();
  optimizer.rewrite([&] {
    group.agree(attempt([&] { restorer->restore(); }));
    optimizer.gather_weights([](std::size_t /*parameter*/) { return true; }, {}).wait();
  });
  if (scaler != nullptr) ScalerAccess::core(*scaler).restore(std::move(*manifest->scaler));
  return info;
}

CheckpointInfo load(const Path& directory, ShardedAdamW& adam, LossScaler* scaler,
                    std::span<const NamedBuffer> buffers) {
  const StandardFloatMode mode;
  const Optimizer& optimizer = OptimizerAccess::optimizer(adam);
  try {
    const StepGroup group(kLoad, optimizer, scaler);
    kernels_on(optimizer.comm.device()).wait_for_all();
    const auto describe = [&](Fingerprint& fingerprint) {
      fingerprint.add("whether there is a scaler", scaler != nullptr);
    };
    group.agree(group.in_optimizer([&] {
      agree(optimizer.comm, {kLoad, {}, describe, group.is_wider()});
    }));
    ManifestSource source(kLoad, directory, optimizer.comm);
    CheckpointInfo info;
    source.use(group.comm(),
               [&] { info = load_once(directory, source, group, adam, scaler, buffers); });
    return info;
  } catch (const std::exception&) {
    fail_collectively(kLoad, optimizer.comm, comm_of(scaler));
  }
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
                                                 const Communicator& comm) try {
  const detail::StandardFloatMode mode;
  detail::ManifestSource source(detail::kInspect, directory, comm);
  std::optional<CheckpointInfo> info;
  source.use(comm, [&] {
    const std::optional<detail::Manifest> manifest = source.read();
    detail::agree(comm, {detail::kInspect, detail::attempt([&] {
                           if (manifest) info = detail::info_of(*manifest, comm);
                         })});
  });
  return info;
} catch (const std::exception&) {
  detail::fail_collectively(detail::kInspect, comm);
}

}  // namespace mpx
