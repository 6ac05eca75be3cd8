#include "sim/threads.hpp"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <random>

#include "reduce/float_mode.hpp"
#include "sim/fault.hpp"

uint3 threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)

namespace mpx::sim {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr std::size_t kStackBytes = std::size_t{68} << 10;  // Not a multiple of a cache's way.

// swapcontext() makes a system call, and would take most of the time. These jumps do not.
using Context = std::array<void*, 5>;

[[gnu::noinline, noreturn]] void jump(Context& to) { __builtin_longjmp(to.data(), 1); }

void save_and_jump(Context& from, Context& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}
// Through a pointer, or the compiler would count on the registers that it seems to leave alone.
void (*volatile const switch_to)(Context&, Context&) = save_and_jump;

enum class State : std::uint8_t { fresh, in_shuffle, at_barrier, finished };

struct Thread {
  State state;
  Context* fiber;
  unsigned shuffles;
};

struct Block {
  const std::function<void()>* kernel;
  Context scheduler;
  std::array<Thread, kMostThreads> threads;
  // A lane may offer its next value while others have yet to take its last.
  std::array<std::array<std::uint64_t, kMostThreads>, 2> offers;
  std::array<Context, kMostThreads> fibers;
  std::array<Context*, kMostThreads> idle;
  unsigned idle_count;
  unsigned fiber_count;
  bool backwards;
} block;

// Seeded, so that a test with one rank repeats.
bool toss() {
  static std::minstd_rand random;
  return random() % 2 == 0;
}

unsigned in_turn(unsigned index, unsigned count, bool backwards = block.backwards) {
  return backwards ? count - 1 - index : index;
}

void yield(State state) {
  Thread& thread = block.threads[threadIdx.x];
  thread.state = state;
  switch_to(*thread.fiber, block.scheduler);
}

void fiber_main() {
  for (;;) {
    (*block.kernel)();
    yield(State::finished);
  }
}

void start_fiber() {
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0,
      kStackBytes};
  mprotect(entry.uc_stack.ss_sp, 4096, PROT_NONE);
  makecontext(&entry, fiber_main, 0);
  if (__builtin_setjmp(block.scheduler.data()) == 0) setcontext(&entry);
}

void (*volatile const start_new_fiber)() = start_fiber;

void resume(unsigned index) {
  Thread& thread = block.threads[index];
  threadIdx.x = index;
  if (thread.state == State::fresh && block.idle_count == 0) {
    thread.fiber = &block.fibers[block.fiber_count++];
    start_new_fiber();
  } else {
    if (thread.state == State::fresh) thread.fiber = block.idle[--block.idle_count];
    switch_to(block.scheduler, *thread.fiber);
  }
  if (thread.state == State::finished) block.idle[block.idle_count++] = thread.fiber;
}

// Until it has finished or is at a barrier.
State run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < kWarp; ++lane) resume(first + in_turn(lane, kWarp));
    const State state = block.threads[first].state;
    for (unsigned lane = 1; lane < kWarp; ++lane) {
      if (block.threads[first + lane].state != state)
        fault("the lanes of a warp wait for different things");
    }
    if (state != State::in_shuffle) return state;
  }
}

void run_block() {
  const unsigned warps = blockDim.x / kWarp;
  std::fill_n(block.threads.begin(), blockDim.x, Thread{State::fresh, nullptr, 0});
  for (unsigned finished = 0; finished != warps;) {
    for (unsigned warp = 0; warp < warps; ++warp) {
      if (run_warp(in_turn(warp, warps) * kWarp) == State::finished) ++finished;
    }
    if (finished != 0 && finished != warps)
      fault("some threads of a block never reach its barrier");
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (threads % kWarp != 0 || threads > kMostThreads)
    fault("a block must be of whole warps, up to 1024 threads");
  const detail::StandardFloatMode mode;
  block.kernel = &kernel;
  const bool backwards = toss();
  gridDim = {blocks, 1, 1};
  blockDim = {threads, 1, 1};
  for (unsigned index = 0; index < blocks; ++index) {
    blockIdx.x = in_turn(index, blocks, backwards);
    block.backwards = toss();
    run_block();
  }
}

std::uint64_t shuffle(std::uint64_t value, unsigned from_lane) {
  const unsigned index = threadIdx.x;
  auto& offers = block.offers[block.threads[index].shuffles++ % 2];
  offers[index] = value;
  yield(State::in_shuffle);
  return offers[index / kWarp * kWarp + from_lane % kWarp];
}

void wait_for_block() { yield(State::at_barrier); }

}  // namespace mpx::sim
