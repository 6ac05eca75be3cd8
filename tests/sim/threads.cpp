#include "sim/threads.hpp"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <utility>

#include "reduce/float_mode.hpp"
#include "sim/fault.hpp"
#include "sim/memory.hpp"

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

Context scheduler;
Block* running = nullptr;

void start_fiber(void (*body)()) {
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0,
      kStackBytes};
  if (entry.uc_stack.ss_sp == MAP_FAILED) fault("too many threads are resident");
  mprotect(entry.uc_stack.ss_sp, 4096, PROT_NONE);
  makecontext(&entry, body, 0);
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&entry);
}
void (*volatile const start_new_fiber)(void (*)()) = start_fiber;

std::minstd_rand& chance() {
  const char* const seed = std::getenv("MPX_SIM_SEED");
  static std::minstd_rand random(seed != nullptr ? std::strtoul(seed, nullptr, 10) : 1);
  return random;
}

unsigned in_turn(unsigned index, unsigned count, bool backwards) {
  return backwards ? count - 1 - index : index;
}

}  // namespace

unsigned draw(unsigned choices) {
  static std::minstd_rand& random = chance();
  return static_cast<unsigned>(random() / 16 % choices);
}

// Fibers last as long as the process, and serve one thread after another.
struct Block::Fiber {
  static inline Fiber* idle = nullptr;

  Context context = {};
  Fiber* next_idle = nullptr;
};

Block& running_block() { return *running; }

void Block::fiber_main() {
  for (;;) {
    running->grid_->kernel();
    running->yield(finished);
  }
}

void Block::yield(State state) {
  Thread& thread = threads_[threadIdx.x];
  thread.state = state;
  switch_to(thread.fiber->context, scheduler);
}

void Block::resume(unsigned index) {
  Thread& thread = threads_[index];
  threadIdx.x = index;
  if (thread.fiber == nullptr && Fiber::idle == nullptr) {
    thread.fiber = new Fiber;
    start_new_fiber(fiber_main);
  } else {
    if (thread.fiber == nullptr) thread.fiber = std::exchange(Fiber::idle, Fiber::idle->next_idle);
    switch_to(scheduler, thread.fiber->context);
  }
  if (thread.state == finished) thread.fiber->next_idle = std::exchange(Fiber::idle, thread.fiber);
}

Block::Census Block::run_warp(unsigned first) {
  for (State runnable = polling;; runnable = in_shuffle) {
    Census census = {};
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      const unsigned index = first + in_turn(lane, kWarp, backwards_);
      if (threads_[index].state <= runnable) resume(index);
      ++census[threads_[index].state];
    }
    if (census[in_shuffle] == 0 || census[polling] != 0) return census;
    if (census[in_shuffle] != kWarp) fault("the lanes of a warp wait for different things");
  }
}

void Block::start(const Grid& grid, unsigned index) {
  if (grid.threads % kWarp != 0 || grid.threads > kMostThreads)
    fault("a block must be of whole warps, up to 1024 threads");
  grid_ = &grid;
  index_ = {index % grid.blocks.x, index / grid.blocks.x, 0};
  threads_.assign(grid.threads, {});
  view_ = {grid.device, grid.access, grid.bytes_to_peers};
  backwards_ = toss();
}

Block::Outcome Block::run() {
  const detail::StandardFloatMode mode;
  running = this;
  space.running_on = grid_->device;
  gridDim = grid_->blocks;
  blockDim = {grid_->threads, 1, 1};
  blockIdx = index_;
  const unsigned warps = grid_->threads / kWarp;
  for (progressed_ = false;; progressed_ = true) {
    Census all = {};
    for (unsigned warp = 0; warp < warps; ++warp) {
      const Census census = run_warp(in_turn(warp, warps, backwards_) * kWarp);
      std::ranges::transform(all, census, all.begin(), std::plus());
    }
    if (all[polling] != 0) return progressed_ ? Outcome::progressed : Outcome::only_polled;
    if (all[finished] == grid_->threads) return view_.finish(), Outcome::finished;
    if (all[finished] != 0) fault("some threads of a block never reach its barrier");
    for (Thread& thread : threads_) thread.state = ready;
    verdict_ = std::exchange(votes_, false);
    view_.pass_barrier();
  }
}

void Block::let_others_run(bool has_progressed) {
  progressed_ = progressed_ || has_progressed;
  yield(polling);
}

std::uint64_t Block::shuffle(std::uint64_t value, unsigned from_lane) {
  const unsigned index = threadIdx.x;
  const unsigned turn = threads_[index].shuffles++ % 2;
  threads_[index].offers[turn] = value;
  yield(in_shuffle);
  return threads_[index / kWarp * kWarp + from_lane % kWarp].offers[turn];
}

bool Block::wait_for_all(bool vote) {
  votes_ = votes_ || vote;
  yield(at_barrier);
  return verdict_;
}

void run_grid(const Grid& grid) {
  static auto* const block = new Block;
  const bool backwards = toss();
  for (unsigned index = 0; index < grid.size(); ++index) {
    block->start(grid, in_turn(index, grid.size(), backwards));
    if (block->run() != Block::Outcome::finished)
      fault("a kernel signals or waits, but nobody has asked whether its blocks fit the device");
  }
}

}  // namespace mpx::sim
