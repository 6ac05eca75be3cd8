// Kernels that wait for each other. All of their blocks, on all devices, are resident together, and
// a seeded scheduler interleaves them wherever one signals or polls.
#pragma once

#include <memory>

#include "sim/machine.hpp"
#include "sim/threads.hpp"

namespace mpx::sim {

// While it waits for a peer, it runs what other queues need to reach their next such kernel.
void enqueue_resident(Queue& queue, const std::shared_ptr<const Grid>& grid);

}  // namespace mpx::sim
