#pragma once

#include <memory>

#include "comm/assemble.hpp"

namespace mpx::test {

// Gives `parts` kernels and a transport that behave as a GPU's do. Their work only queues up, and
// runs when someone reads a status. Until then the memory that they allocated cannot be touched.
// The bytes travel over `wire`.
void add_deferred_device(detail::Parts& parts, std::shared_ptr<Transport> wire);

}  // namespace mpx::test
