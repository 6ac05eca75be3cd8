#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace mpx::sim {

// For what would crash, hang or corrupt on a real device, with no error code to show for it.
[[noreturn]] inline void fault(const std::string& what) {
  std::fprintf(stderr, "simulated device: %s\n", what.c_str());
  std::abort();
}

}  // namespace mpx::sim
