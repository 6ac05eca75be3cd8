// Communicators whose ranks are threads.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/assemble.hpp"
#include "mpx/mpx.hpp"

namespace mpx::test {

// One way to run the collectives.
struct Mode {
  const char* name;
  Algorithm algorithm;
  bool one_host;
  Memory memory;  // Device memory is that of the deferred device.
};

inline constexpr Mode kShm{"shm", Algorithm::shm, true, Memory::host};
inline constexpr Mode kDoubling{"doubling", Algorithm::doubling, true, Memory::host};
inline constexpr Mode kDirect{"direct", Algorithm::direct, true, Memory::host};
inline constexpr Mode kSeveralHosts{"several_hosts", Algorithm::automatic, false, Memory::host};
inline constexpr Mode kDeferredDoubling{"deferred_doubling", Algorithm::doubling, true,
                                        Memory::device};
inline constexpr Mode kDeferredDirect{"deferred_direct", Algorithm::direct, true, Memory::device};

inline constexpr std::array kHostModes = {kShm, kDoubling, kDirect, kSeveralHosts};
inline constexpr std::array kAllModes = {kShm,          kDoubling,         kDirect,
                                         kSeveralHosts, kDeferredDoubling, kDeferredDirect};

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

  // Runs `body` on each rank. An exception that leaves it fails the test.
  void run(const std::function<void(const Communicator&)>& body) const;
  // Likewise, but each rank makes its own communicator.
  void run_unconnected(const std::function<void(int rank, const detail::Parts&)>& body) const;

  // Likewise, with a second communicator over each `group_size` neighbouring ranks.
  void run_in_groups(
      int group_size,
      const std::function<void(const Communicator& all, const Communicator& group)>& body) const;

  [[nodiscard]] CommOptions options() const;
};

}  // namespace mpx::test
