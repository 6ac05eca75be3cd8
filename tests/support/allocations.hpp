// A replacement for operator new, which counts and fails on demand. Link the target `allocations`.
#pragma once

#include <functional>

namespace mpx::test {

// If set, it runs before each allocation on this thread, which fails if it returns true. What it
// allocates itself does not count.
const std::function<bool()>*& allocation_hook();

}  // namespace mpx::test
