// Communicators whose ranks are threads.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/assemble.hpp"
#include "mpx/mpx.hpp"
#include "support/target.hpp"

namespace mpx::test {

// One way to run the collectives.
struct Mode {
  const char* name;
  Algorithm algorithm;
  bool one_host;
};

inline constexpr Mode kShm{"shm", Algorithm::shm, true};
inline constexpr Mode kDoubling{"doubling", Algorithm::doubling, true};
inline constexpr Mode kDirect{"direct", Algorithm::direct, true};
inline constexpr Mode kSeveralHosts{"several_hosts", Algorithm::automatic, false};

// Those that differ on the target.
std::vector<Mode> all_modes();

inline std::ostream& operator<<(std::ostream& stream, const Mode& mode) {
  return stream << mode.name;
}

// Chunks so small that a few thousand elements take many rounds.
detail::Tuning tiny_chunks();

struct World {
  int size = 2;
  Mode mode = kShm;
  detail::Tuning tuning = {};
  double timeout = 120;
  std::optional<bool> check_arguments = {};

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

}  // namespace mpx::test
