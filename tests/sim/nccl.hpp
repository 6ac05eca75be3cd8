#pragma once

#include "sim/messages.hpp"

// It is never freed, so that a use after its end is seen.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<mpx::sim::Member> member;
  bool blocking = true;
  bool connected = false;
  bool ended = false;
  std::shared_ptr<int> token = std::make_shared<int>();  // Each captured group has a copy.
  std::set<int> peers = {};                              // Those that it has had a message with.
  // A call in progress takes effect only after some polls.
  std::function<void()> in_progress = {};
  int polls_left = 0;
  unsigned calls = 0;
};

namespace mpx::sim {

// Adds to the thread's open group, or else is a group of its own. The caller holds an Entry.
ncclResult_t add_to_group(ncclComm& comm, cudaStream_t handle,
                          const std::vector<Transfer>& transfers,
                          const std::function<void()>& then = {});

}  // namespace mpx::sim
