// Communicators whose ranks are threads.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/assemble.hpp"
#include "mpx/mpx.hpp"
#include "oracle/problem.hpp"
#include "support/target.hpp"

namespace mpx::test {

// One way to run the collectives.
struct Mode {
  const char* name;
  Algorithm algorithm;
  int (*host_of)(int rank);
  Compress compress = Compress::off;
};

constexpr int one_host(int /*rank*/) { return 0; }
constexpr int own_host(int rank) { return rank; }
// Hosts of 2, 3, 1 and 4 ranks, and then the same hosts again.
constexpr int uneven_hosts(int rank) { return std::array{0, 0, 1, 1, 1, 2, 3, 3, 3, 3}[rank % 10]; }
template <int kRanks>
constexpr int hosts_of(int rank) {
  return rank / kRanks;
}
template <int kHosts>
constexpr int round_robin(int rank) {
  return rank % kHosts;
}

inline constexpr Mode kShm{"shm", Algorithm::shm, one_host};
inline constexpr Mode kDoubling{"doubling", Algorithm::doubling, one_host};
inline constexpr Mode kDirect{"direct", Algorithm::direct, one_host};
inline constexpr Mode kSeveralHosts{"several_hosts", Algorithm::automatic, own_host};
inline constexpr Mode kPeer{"peer", Algorithm::peer, one_host};
inline constexpr Mode kTwoLevel{"two_level", Algorithm::two_level, uneven_hosts};
inline constexpr Mode kPacked{"packed", Algorithm::automatic, uneven_hosts, Compress::on};

// On a device, shm is the automatic choice: peer kernels, where each rank has a GPU of its own.
std::vector<Mode> all_modes();

inline std::ostream& operator<<(std::ostream& stream, const Mode& mode) {
  return stream << mode.name;
}

// Chunks so small that a few thousand elements take many rounds, and limits so low that five hosts
// are many.
detail::Tuning tiny_chunks();

// Shorter than any slot, so that the first messages of most calls have a tail.
inline constexpr std::size_t kUnsized = 600;

struct World {
  int size = 2;
  Mode mode = kShm;
  detail::Tuning tuning = {};
  double timeout = 120;
  std::optional<bool> check_arguments = {};
  const detail::Listing* trial = nullptr;
  std::size_t unsized = kUnsized;  // As in a ThreadNetwork.

  // Runs `body` on each rank. An exception that leaves it fails the test.
  void run(const std::function<void(const Communicator&)>& body) const;
  // Likewise, but each rank makes its own communicator.
  void run_unconnected(const std::function<void(int rank, const detail::Parts&)>& body) const;

  // Likewise, with a second communicator over each `group_size` neighbouring ranks.
  void run_in_groups(
      int group_size,
      const std::function<void(const Communicator& all, const Communicator& group)>& body) const;

  // For a rank's thread. With a device as the target, each rank has one, and shares it if it must.
  [[nodiscard]] CommOptions options() const;
  [[nodiscard]] bool uses_nccl() const;
};

// Runs the problems on the target. Each rank checks its share against the oracle, and all must end
// with the same bytes and the right flag.
void expect_all_right(const World& world, std::vector<oracle::Problem> problems);

}  // namespace mpx::test
