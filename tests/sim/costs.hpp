// What work asks of this thread's device, as the simulator counts it.
#pragma once

#include <functional>

#include "sim/control.hpp"

namespace mpx::test {

inline sim::Counts cost_of(const std::function<void()>& work) {
  using sim::Counts;
  const Counts before = sim::counts();
  work();
  Counts cost = sim::counts();
  for (long Counts::*count :
       {&Counts::calls, &Counts::launches, &Counts::groups, &Counts::overlapped, &Counts::waits,
        &Counts::allocations, &Counts::bytes_to_peers, &Counts::bytes_allocated})
    cost.*count -= before.*count;
  return cost;
}

// For sizes that would take too long to simulate.
struct WithoutKernels {
  WithoutKernels() { sim::skip_kernels(true); }
  WithoutKernels(const WithoutKernels&) = delete;
  WithoutKernels& operator=(const WithoutKernels&) = delete;
  ~WithoutKernels() { sim::skip_kernels(false); }
};

}  // namespace mpx::test
