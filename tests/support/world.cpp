#include "support/world.hpp"

#include <algorithm>
#include <deque>
#include <thread>

#include "oracle/device_memory.hpp"
#include "oracle/thread_network.hpp"
#include "oracle/trial.hpp"

namespace mpx::test {
namespace {

// What one communicator's ranks are connected by.
struct Networks {
  Networks(int size, const World& world)
      : host(size, world.unsized, world.unsized != 0), device(size) {}

  detail::Parts parts(int rank, const std::string& host_name, const World& world) {
    const bool shared = on_device() && !world.uses_nccl();
    return {.host = host.transport(rank, host_name),
            .device = shared ? target().transport_without_nccl(device.transport(rank)) : nullptr,
            .tuning = world.tuning,
            .trial = world.trial};
  }

  oracle::ThreadNetwork host;
  oracle::ThreadNetwork device;
};

thread_local int device_here = Device::kAutomatic;

}  // namespace

std::vector<Mode> all_modes() {
  std::vector modes = {kShm, kDoubling, kDirect, kSeveralHosts, kTwoLevel};
  if (!on_device()) modes.push_back(kPacked);
  return modes;
}

detail::Tuning tiny_chunks() {
  return {.shm_slot_bytes = 512,
          .transport_slot_bytes = 1024,
          .doubling_bytes = 2048,
          .device_slot_bytes = 1024,
          .device_doubling_bytes = 2048,
          .peer_blocks = 3,
          .peer_slot_bytes = 512,
          .peer_one_shot_bytes = 2048,
          .window = 2,
          .device_window = 2,
          .shm_eager_bytes = 512,
          .transport_eager_bytes = 512,
          .handshake_peers = 4,
          .ungrouped_hosts = 4,
          .packing_bytes = 2048,
          .streaming_bytes = 4096};
}

bool World::uses_nccl() const {
  return target().nccl == Target::with_enough_gpus ? size <= cuda_device_count()
                                                   : target().nccl == Target::always;
}

CommOptions World::options() const {
  return {.timeout = std::chrono::duration<double>(timeout),
          .algorithm = mode.algorithm,
          .device = on_device() ? Device::cuda(device_here) : Device::cpu(),
          .check_arguments = check_arguments,
          .compress = mode.compress};
}

void World::run(const std::function<void(const Communicator&)>& body) const {
  run_unconnected(
      [&](int /*rank*/, const detail::Parts& parts) { body(detail::assemble(parts, options())); });
}

void World::run_in_groups(
    int group_size,
    const std::function<void(const Communicator&, const Communicator&)>& body) const {
  std::deque<Networks> groups;
  for (int first = 0; first < size; first += group_size) groups.emplace_back(group_size, *this);
  run([&](const Communicator& all) {
    Networks& own = groups[all.rank() / group_size];
    body(all, detail::assemble(own.parts(all.rank() % group_size, "one-host", *this), options()));
  });
}

void World::run_unconnected(const std::function<void(int, const detail::Parts&)>& body) const {
  Networks networks(size, *this);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      SCOPED_TRACE(std::string(mode.name) + ", rank " + std::to_string(rank) + " of " +
                   std::to_string(size));
      try {
        if (on_device()) oracle::use_device(device_here = rank % cuda_device_count());
        body(rank, networks.parts(rank, "node" + std::to_string(mode.host_of(rank)), *this));
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

void expect_all_right(const World& world, std::vector<oracle::Problem> problems) {
  struct Outcome {
    std::uint64_t hash;
    bool flag;
    bool expects_flag;
    bool allows_flag;
  };
  for (oracle::Problem& problem : problems) problem.memory = target().memory;
  std::vector outcomes(problems.size(), std::vector<Outcome>(world.size));
  world.run([&](const Communicator& comm) {
    for (std::size_t i = 0; i < problems.size(); ++i) {
      oracle::Trial trial(problems[i], comm.rank());
      const bool flag = trial.run(comm);
      const oracle::Findings findings = trial.verify(oracle::Trial::Scope::share);
      EXPECT_EQ(findings.mismatches, 0) << findings.first << "\n" << describe(problems[i]);
      outcomes[i][comm.rank()] = {trial.hash(), flag, findings.expects_flag, findings.allows_flag};
    }
  });
  for (std::size_t i = 0; i < problems.size(); ++i) {
    const bool flag =
        std::ranges::any_of(outcomes[i], &Outcome::expects_flag) ||
        (outcomes[i][0].flag && std::ranges::any_of(outcomes[i], &Outcome::allows_flag));
    for (const Outcome& outcome : outcomes[i]) {
      ASSERT_EQ(outcome.hash, outcomes[i][0].hash) << describe(problems[i]);
      ASSERT_EQ(outcome.flag, flag) << describe(problems[i]);
    }
  }
}

}  // namespace mpx::test
