// How an Engine connects.
#include <algorithm>

#include "device/choice.hpp"
#include "engine/engine.hpp"
#include "handshake/shm_handshake.hpp"
#include "handshake/team_handshake.hpp"
#include "handshake/transport_handshake.hpp"
#include "reduce/runtime/random.hpp"
#include "transport/nccl.hpp"

namespace mpx::detail {
namespace {

// These two go over the transport, even between the ranks of a host.
bool needs_transport(Algorithm algorithm) {
  return algorithm == Algorithm::doubling || algorithm == Algorithm::direct;
}

std::string forcing(Algorithm algorithm) {
  return "algorithm " + std::string(to_string(algorithm)) + " is forced";
}

struct Identity {
  std::uint64_t random;
  std::int64_t job_rank;
};

// Each rank's number from its launcher. Empty if those equal the communicator's ranks, or if one is
// unknown or repeated, as among the threads of a process.
std::vector<int> job_ranks_of(const std::vector<Identity>& identities) {
  std::vector<int> ranks;
  bool renumbered = false;
  for (const Identity& identity : identities) {
    renumbered = renumbered || identity.job_rank != std::ssize(ranks);
    ranks.push_back(static_cast<int>(identity.job_rank));
  }
  std::vector<int> distinct = ranks;
  sort_ranks(distinct);
  return renumbered && distinct.size() == ranks.size() && distinct[0] >= 0 ? ranks
                                                                           : std::vector<int>();
}

bool shares_hosts(const Group& group) {
  return std::ranges::max(group.host_indices) + 1 < group.size;
}

}  // namespace

Fault Engine::connect(const Parts& parts) {
  // All versions start with this exchange.
  std::vector<std::string> protocols;
  for (const std::uint64_t protocol : control_.gather(settings_.tuning.protocol))
    protocols.push_back(std::to_string(protocol));
  if (!all_equal(protocols)) {
    return Error(ErrorCode::mismatch,
                 "the ranks run different versions of mpx; their protocol differs: " +
                     values_by_rank(protocols));
  }
  const auto identities = control_.gather(Identity{random_bits(), launchers_rank()});
  id_ = identities[0].random | 1;
  group_.job_ranks = job_ranks_of(identities);
  group_.set_hosts(control_.gather_text(parts.host->host()), settings_.ranks_per_host);
  const auto describe = [&](Fingerprint& fingerprint) {
    settings_.describe(fingerprint);
    fingerprint.add("the transport's max_unsized_bytes()", parts.host->max_unsized_bytes());
    fingerprint.add("the transport's accepts_user_buffers()", parts.host->accepts_user_buffers());
  };
  if (Fault fault = control_.compare({{}, settings_.fault, describe})) return fault;
  if (settings_.algorithm == Algorithm::shm && !all_equal(group_.hosts)) {
    return Error(ErrorCode::invalid_argument,
                 "algorithm shm needs all ranks on one host, but " + values_by_rank(group_.hosts));
  }
  connect_host(parts);
  return settings_.device.memory() == Memory::device ? connect_device(parts) : std::nullopt;
}

void Engine::connect_host(const Parts& parts) {
  const Tuning& tuning = settings_.tuning;
  const bool forced = needs_transport(settings_.algorithm);
  const bool one_host = all_equal(group_.hosts);
  const Topology& topology = topology_.emplace(
      forced || one_host ? Topology::flat(group_.size, group_.rank)
                         : Topology(group_.host_indices, group_.rank, tuning.ungrouped_hosts));
  std::string why_not = forced ? forcing(settings_.algorithm) : "each is on a host of its own";
  const std::string unmonitored = shares_hosts(group_) ? monitor_.connect(control_) : "";
  if (!unmonitored.empty()) {
    if (!forced) why_not = unmonitored;
  } else if (topology.hosts() < topology.size()) {
    const std::size_t message_bytes =
        link_message_bytes(topology, Memory::host, /*shared=*/true, tuning);
    const std::size_t messages =
        topology.local_ranks().size() > 1 ? topology.most_owners(topology.host()) : 0;
    arena_ = std::make_unique<Arena>(host_link_, messages * message_bytes, kApart);
  } else if (one_host && !forced) {
    // Between two ranks, one-shot moves no more bytes than direct exchange does.
    const std::size_t eager_bytes = tuning.shm_eager_bytes * (group_.size == 2 ? 4 : 1);
    arena_ = std::make_unique<Arena>(
        host_link_,
        message_capacity(tuning.shm_budget_bytes, Channel::kDepth * group_.size,
                         tuning.shm_slot_bytes),
        kApart + message_capacity(eager_bytes, group_.size, eager_bytes));
  }
  if (arena_) why_not = arena_->connect(control_);
  if (!why_not.empty()) arena_.reset();

  // Packing never pays between simulated hosts on one machine.
  const bool one_machine = std::ssize(group_.machine_ranks) == group_.size;
  const bool never = (arena_ && !topology.hierarchical()) ||
                     (one_machine && settings_.compress == Compress::automatic);
  packing_.emplace(never ? Compress::off : settings_.compress);
  auto resources = std::make_unique<Resources>(Memory::host, topology, tuning, host_link_,
                                               arena_.get(), &*packing_);
  choose_handshake(*resources);
  host_.emplace(std::move(resources), settings_.algorithm, parts.trial);
  if (!host_->resources().all_share_memory) {
    // A transport may connect two ranks at their first message, and watch them only from then on.
    control_.check_in();
    next_ = Next::data;
    host_->resources().share_status({});
    next_ = Next::check_in;
  }
  if (group_.size == 1) return;
  std::string choice = std::to_string(group_.size) + " ranks ";
  if (topology.hierarchical())
    choice +=
        "on " + std::to_string(topology.hosts()) + " hosts" +
        (topology.grouped() ? " in " + std::to_string(topology.top().hosts()) + " groups" : "") +
        " are a hierarchy, and within a host ";
  settings_.write_log(choice + (arena_ ? "use shared memory, " +
                                             std::to_string(arena_->region_bytes()) + " bytes each"
                                       : "use the transport, not shared memory: " + why_not));
}

void Engine::choose_handshake(Resources& resources) {
  const Tuning& tuning = settings_.tuning;
  const Topology& topology = *topology_;
  auto* const channel = dynamic_cast<TransportChannel*>(resources.peers.channel.get());
  // With more than twice its window, a link would wait for sends before it has posted the receives.
  const bool few = topology.most_peers() <= std::min(tuning.handshake_peers, 2 * tuning.window) &&
                   !topology.grouped();
  resources.handshake_carries_rounds =
      channel != nullptr && few && (arena_ || !topology.hierarchical()) &&
      host_link_.transport().max_unsized_bytes() >= TeamHandshake::kLeastHead &&
      settings_.algorithm != Algorithm::doubling;
  if (resources.all_share_memory) {
    handshake_ = std::make_unique<ShmHandshake>(*arena_, tuning.first_sequence);
  } else if (resources.handshake_carries_rounds) {
    handshake_ =
        std::make_unique<TeamHandshake>(host_link_, *channel, arena_.get(), tuning.first_sequence);
  } else {
    handshake_ = std::make_unique<TransportHandshake>(host_link_, tuning.transport_eager_bytes);
  }
  resources.handshake = handshake_.get();
}

Fault Engine::connect_peers() {
  if (!shares_hosts(group_)) return std::nullopt;
  const bool forced = settings_.algorithm == Algorithm::peer;
  const std::string why_not =
      needs_transport(settings_.algorithm)
          ? forcing(settings_.algorithm)
          : context_->connect_peers(
                control_, settings_.tuning,
                {.collectives = !topology_->hierarchical(),
                 .channel_bytes = peer_channel_bytes(*topology_, settings_.tuning),
                 .may_share_a_gpu = forced});
  if (forced && !why_not.empty())
    return Error(ErrorCode::device, forcing(Algorithm::peer) + ", but " + why_not);
  settings_.write_log(why_not.empty()
                          ? "within a host, device buffers go by peer kernels; rank 0 is on " +
                                to_string(device())
                          : "device buffers do not go by peer kernels: " + why_not);
  return std::nullopt;
}

// What can fail on one rank alone is done while the others can still be told.
Fault Engine::connect_device(const Parts& parts) {
  const auto on_all = [&](const auto& action) {
    return control_.compare({{}, detail::attempt(action)});
  };
  const std::vector candidates = control_.gather(candidates_for(settings_.device, group_));
  if (Fault fault = on_all([&] {
        context_.emplace(choose_device(settings_.device, group_, candidates), group_, counters_,
                         waits_, settings_.tuning.device_window);
      }))
    return fault;
  if (Fault fault = connect_peers()) return fault;

  Peers* const peers = context_->peers();
  const bool needs_link = group_.size > 1 && (peers == nullptr || topology_->hierarchical());
  std::shared_ptr<Transport> transport = needs_link ? parts.device : nullptr;
  std::vector<char> id;
  if (Fault fault = on_all([&] {
        device_.emplace(std::make_unique<Resources>(Memory::device, *topology_, settings_.tuning,
                                                    context_->link(), nullptr, nullptr, peers),
                        settings_.algorithm, parts.trial);
        if (!needs_link || transport) return;
        const std::string version = load_nccl(settings_.nccl);
        if (group_.rank == 0) id = make_nccl_id();
        settings_.write_log(
            (peers != nullptr ? "between hosts, " : "") +
            ("device buffers go over NCCL " + version + "; rank 0 is on " + to_string(device())));
      }))
    return fault;
  if (needs_link && !transport)
    transport = connect_nccl(control_.broadcast(std::span<const char>(id)), group_, device().index);
  context_->watchdog().watch(transport);

  // NCCL connects to a peer, and allocates for it, at the first message.
  Resources& resources = device_->resources();
  const std::shared_ptr own_stream = make_own_stream(device().index);
  const Stream stream(own_stream.get());
  const auto greet = [&](const Report& report) {
    context_->begin(resources.workspace.status, stream);
    resources.share_status(stream);
    device_->connect(stream);
    context_->end(resources.workspace.status, report, stream);
  };
  context_->queue(nullptr, stream, greet).wait();
  return std::nullopt;
}

}  // namespace mpx::detail
