// How an Engine connects.
#include <algorithm>

#include "engine/engine.hpp"
#include "handshake/shm_handshake.hpp"
#include "handshake/transport_handshake.hpp"
#include "reduce/arguments.hpp"
#include "transport/nccl.hpp"

namespace mpx::detail {
std::optional<Error> Engine::connect(const Parts& parts) {
  std::vector<std::string> protocols;
  for (const std::uint64_t protocol : control_.gather(tuning_.protocol))
    protocols.push_back(std::to_string(protocol));
  if (!all_equal(protocols)) {
    return Error(ErrorCode::mismatch,
                 "the ranks run different versions of mpx; their protocol differs: " +
                     values_by_rank(protocols));
  }
  const std::vector<std::string> machines = control_.gather_text(parts.host->host());
  group_.set_hosts(machines, settings_.ranks_per_host);
  const std::string faults = faults_by_rank(control_.gather_text(settings_.fault));
  if (!faults.empty()) return Error(ErrorCode::invalid_argument, faults);
  const std::array<std::pair<const char*, std::string>, 4> shared = {
      {{"algorithm (MPX_ALGORITHM)", std::string(to_string(settings_.algorithm))},
       {"device", to_string(Device{settings_.device.type})},
       {"check_arguments (MPX_CHECK_ARGUMENTS)", settings_.check_arguments ? "on" : "off"},
       {"ranks_per_host (MPX_RANKS_PER_HOST)", std::to_string(settings_.ranks_per_host)}}};
  for (const auto& [name, value] : shared) {
    const std::vector<std::string> values = control_.gather_text(value);
    if (!all_equal(values))
      return Error(ErrorCode::mismatch, name + (" differs: " + values_by_rank(values)));
  }
  if (settings_.algorithm == Algorithm::shm && !all_equal(group_.hosts)) {
    return Error(ErrorCode::invalid_argument,
                 "algorithm shm needs all ranks on one host, but " + values_by_rank(group_.hosts));
  }
  connect_host();
  return settings_.device.memory() == Memory::device ? connect_device(parts) : std::nullopt;
}

void Engine::connect_host() {
  const bool forced =
      settings_.algorithm == Algorithm::doubling || settings_.algorithm == Algorithm::direct;
  const bool one_host = all_equal(group_.hosts);
  const Topology& topology =
      topology_.emplace(forced || one_host ? Topology::flat(group_.size, group_.rank)
                                           : Topology(group_.host_indices, group_.rank));
  std::string why_not =
      forced ? "algorithm " + std::string(to_string(settings_.algorithm)) + " is forced"
             : "each is on a host of its own";
  const bool shares_hosts = std::ranges::max(group_.host_indices) + 1 < group_.size;
  const std::string unmonitored = shares_hosts ? monitor_.connect(control_) : "";
  if (!unmonitored.empty()) {
    if (!forced) why_not = unmonitored;
  } else if (topology.hierarchical()) {
    const std::size_t message_bytes =
        link_message_bytes(topology, Memory::host, /*shared=*/true, tuning_);
    const std::size_t messages =
        topology.local_ranks().size() > 1 ? topology.most_owners(topology.host()) : 0;
    arena_ = std::make_unique<Arena>(host_link_, monitor_, topology.local_ranks(),
                                     messages * message_bytes);
  } else if (one_host && !forced) {
    arena_ = std::make_unique<Arena>(host_link_, monitor_, tuning_);
  }
  if (arena_) why_not = arena_->connect(control_);
  if (!why_not.empty()) arena_.reset();

  host_.emplace(call_, topology, Memory::host, host_link_, arena_.get(), tuning_);
  if (host_->doubling) {
    handshake_ = std::make_unique<TransportHandshake>(host_link_, *host_->doubling,
                                                      tuning_.transport_eager_bytes);
  } else {
    handshake_ = std::make_unique<ShmHandshake>(*arena_, host_->payload, tuning_.first_sequence);
  }
  if (group_.size == 1) return;
  std::string choice = std::to_string(group_.size) + " ranks ";
  if (topology.hierarchical())
    choice +=
        "on " + std::to_string(topology.hosts()) + " hosts work in two levels, and within a host ";
  settings_.explain(choice + (arena_ ? "use shared memory, " +
                                           std::to_string(arena_->region_bytes()) + " bytes each"
                                     : "use the transport, not shared memory: " + why_not));
}

std::optional<Error> Engine::connect_device(const Parts& parts) {
  // All that can fail on one rank alone comes first, while the others can still be told.
  std::vector<char> id;
  std::string fault;
  int code = 0;
  try {
    context_.emplace(settings_.device, group_, counters_, tuning_.device_window);
    device_.emplace(call_, *topology_, Memory::device, context_->link(), nullptr, tuning_);
    if (!parts.device) {
      const std::string version = load_nccl(settings_.nccl);
      if (group_.rank == 0) id = make_nccl_id();
      settings_.explain("device buffers go over NCCL " + version + "; rank 0 is on " +
                        to_string(device()));
    }
  } catch (const Error& error) {
    fault = error.what();
    code = static_cast<int>(error.code());
  }
  for (const int any : control_.gather(code)) {
    if (any != 0)
      return Error(static_cast<ErrorCode>(any), faults_by_rank(control_.gather_text(fault)));
  }
  context_->watchdog().watch(
      parts.device
          ? parts.device
          : connect_nccl(control_.broadcast(std::span<const char>(id)), group_, device().index));

  // NCCL connects to a peer, and allocates for it, at the first message.
  context_->begin(device_->status, {});
  device_->direct.share_status();
  if (topology_->hierarchical()) device_->doubling->share_status();
  context_->end(device_->status, nullptr, {}).wait();
  return std::nullopt;
}

}  // namespace mpx::detail
