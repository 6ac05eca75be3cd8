// Threads, warps and blocks. A thread is a fiber that runs until it must wait for others. Blocks,
// warps and lanes run forwards or backwards at random, so that code which counts on an order goes
// wrong.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "sim/ordering.hpp"

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace mpx::sim {

// All of the simulator's chance. It is seeded, by MPX_SIM_SEED if that is set.
unsigned draw(unsigned choices);
inline bool toss() { return draw(2) == 0; }

struct Grid {
  std::function<void()> kernel;  // It runs once for each thread.
  uint3 blocks;
  unsigned threads;
  int device;
  PeerAccess access;
  long* bytes_to_peers;

  [[nodiscard]] unsigned size() const { return blocks.x * blocks.y; }
};

class Block {
 public:
  enum class Outcome : std::uint8_t { finished, progressed, only_polled };

  // It may have run another before, to its end.
  void start(const Grid& grid, unsigned index);
  // Until each thread has finished, has let others run, or waits at a barrier for one that has.
  Outcome run();

  [[nodiscard]] View& view() { return view_; }

  // For the running thread.
  void let_others_run(bool has_progressed);
  std::uint64_t shuffle(std::uint64_t value, unsigned from_lane);
  bool wait_for_all(bool vote);

 private:
  enum State : std::uint8_t { ready, polling, in_shuffle, at_barrier, finished, states };
  struct Fiber;
  struct Thread {
    State state = ready;
    Fiber* fiber = nullptr;
    unsigned shuffles = 0;
    // A lane may offer its next value while others have yet to take its last.
    std::array<std::uint64_t, 2> offers = {};
  };
  using Census = std::array<unsigned, states>;

  [[noreturn]] static void fiber_main();
  void yield(State state);
  void resume(unsigned index);
  Census run_warp(unsigned first);

  const Grid* grid_ = nullptr;
  uint3 index_ = {};
  std::vector<Thread> threads_;
  View view_;
  bool backwards_ = false;
  bool progressed_ = false;
  bool votes_ = false;  // At the barrier that is filling.
  bool verdict_ = false;
};

Block& running_block();
inline View& running_view() { return running_block().view(); }
inline void let_others_run(bool has_progressed) { running_block().let_others_run(has_progressed); }

// One block after another, each to its end.
void run_grid(const Grid& grid);

}  // namespace mpx::sim
