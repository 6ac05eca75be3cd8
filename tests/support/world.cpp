#include "support/world.hpp"

#include <deque>
#include <thread>

#include "support/deferred_device.hpp"
#include "support/thread_network.hpp"

namespace mpx::test {

detail::Tuning tiny_chunks() {
  return {.shm_slot_bytes = 512,
          .transport_slot_bytes = 1024,
          .doubling_bytes = 2048,
          .shm_rider_budget = 512,
          .transport_rider_bytes = 512,
          .streaming_bytes = 4096};
}

CommOptions World::options() const {
  return {.timeout = std::chrono::duration<double>(timeout), .algorithm = mode.algorithm};
}

void World::run(const std::function<void(const Communicator&)>& body) const {
  run_unconnected(
      [&](int /*rank*/, const detail::Parts& parts) { body(detail::assemble(parts, options())); });
}

void World::run_in_groups(
    int group_size,
    const std::function<void(const Communicator&, const Communicator&)>& body) const {
  std::deque<ThreadNetwork> networks;
  for (int first = 0; first < size; first += group_size) networks.emplace_back(group_size);
  run([&](const Communicator& all) {
    body(all, Communicator(networks[all.rank() / group_size].transport(all.rank() % group_size),
                           options()));
  });
}

void World::run_unconnected(const std::function<void(int, const detail::Parts&)>& body) const {
  ThreadNetwork host(size);
  ThreadNetwork device(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      SCOPED_TRACE(std::string(mode.name) + ", rank " + std::to_string(rank) + " of " +
                   std::to_string(size));
      detail::Parts parts{
          .host = host.transport(rank, "node" + std::to_string(mode.one_host ? 0 : rank)),
          .tuning = tuning};
      if (mode.memory == Memory::device) add_deferred_device(parts, device.transport(rank));
      try {
        body(rank, parts);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

}  // namespace mpx::test
