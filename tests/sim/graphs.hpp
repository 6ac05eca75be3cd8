// Stream capture. Each stream that joins a capture is a lane of the graph, and gets a fresh queue
// at each launch.
#pragma once

#include <thread>

#include "sim/machine.hpp"

namespace mpx::sim {

// Where each event that was recorded in the capture lies, in one launch.
using Replay = std::map<std::size_t, Mark>;
// For each lane, how many of its nodes lie before some point.
using Clock = std::map<std::size_t, std::size_t>;

struct Capture {
  struct Node {
    std::size_t lane;
    std::function<void(Queue&, Replay&)> enqueue;
  };

  // A node that must be joined to the first lane.
  void add(std::size_t lane, std::function<void(Queue&, Replay&)> enqueue) {
    nodes.push_back({lane, std::move(enqueue)});
    ++clocks[lane][lane];
  }

  unsigned long long id = 0;
  std::vector<CUstream_st*> lanes;
  std::map<std::size_t, Clock> clocks;  // By lane.
  std::vector<Node> nodes;
  bool invalid = false;
  bool ended = false;
};

// Whether this thread has begun a capture, and so must not allocate or wait. If so, the capture is
// now invalid.
bool breaks_capture();

}  // namespace mpx::sim

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  int device = 0;
  bool timed = false;
  mpx::sim::Mark mark = {};
  bool polled = false;
  std::shared_ptr<std::chrono::steady_clock::time_point> time = {};
  // If its last record was captured:
  std::shared_ptr<mpx::sim::Capture> capture = {};
  std::size_t node = 0;
  mpx::sim::Clock clock = {};
};
