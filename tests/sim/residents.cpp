#include "sim/residents.hpp"

#include <algorithm>
#include <list>

#include "sim/fault.hpp"

namespace mpx::sim {
namespace {

using Clock = std::chrono::steady_clock;

// Enough turns for a polling thread to lose its patience, and to see what the host has said.
constexpr int kIdleTurns = 4;
constexpr std::chrono::seconds kDeadlock(2);

struct Launch {
  std::shared_ptr<const Grid> grid;
  bool started = false;
  unsigned unfinished = grid->size();
};

struct Resident {
  std::shared_ptr<Launch> launch;
  std::unique_ptr<Block> block;
};

struct Scheduler {
  std::vector<Resident> residents;
  std::list<Mark> queued;  // The ends of the launches.
  bool driving = false;
  Clock::time_point last_progress;
};
Scheduler& scheduler() {
  static auto* const only = new Scheduler;
  return *only;
}

void start(const std::shared_ptr<Launch>& launch) {
  launch->started = true;
  scheduler().last_progress = Clock::now();
  for (unsigned index = 0; index < launch->grid->size(); ++index) {
    scheduler().residents.push_back({launch, std::make_unique<Block>()});
    scheduler().residents.back().block->start(*launch->grid, index);
  }
}

// Returns whether any block got further. Half of the time a block runs as far ahead as it can.
bool run_until_all_poll() {
  std::vector<Resident>& residents = scheduler().residents;
  bool any = false;
  // Those before `stuck` have only polled since the last progress.
  for (std::size_t stuck = 0; stuck < residents.size();) {
    std::swap(residents[stuck],
              residents[stuck + draw(static_cast<unsigned>(residents.size() - stuck))]);
    Resident& resident = residents[stuck];
    const bool runs_ahead = toss();
    bool progressed = false;
    for (int idle = 0; idle < kIdleTurns && (runs_ahead || !progressed);) {
      const Block::Outcome outcome = resident.block->run();
      progressed = progressed || outcome != Block::Outcome::only_polled;
      idle = outcome == Block::Outcome::only_polled ? idle + 1 : 0;
      if (outcome != Block::Outcome::finished) continue;
      --resident.launch->unfinished;
      residents.erase(residents.begin() + static_cast<std::ptrdiff_t>(stuck));
      break;
    }
    stuck = progressed ? 0 : stuck + 1;
    any = any || progressed;
  }
  if (any) scheduler().last_progress = Clock::now();
  return any;
}

// Returns whether any operation has finished.
bool advance_other_queues() {
  const std::uint64_t before = machine().operations_finished;
  std::list<Mark>& queued = scheduler().queued;
  queued.remove_if([](const Mark& mark) { return mark.reached(); });
  std::set<const Queue*> tried;
  for (const Mark& mark : queued) {
    if (tried.insert(mark.queue.get()).second) static_cast<void>(mark.advance());
  }
  return machine().operations_finished != before;
}

void check_for_deadlock() {
  if (Clock::now() - scheduler().last_progress < kDeadlock) return;
  std::set<int> polling;
  std::set<int> awaited;
  for (const Resident& resident : scheduler().residents) {
    polling.insert(resident.launch->grid->device);
    awaited.insert(resident.block->view().peers().begin(), resident.block->view().peers().end());
  }
  // Ranks that share a device cannot be told apart.
  if (polling.size() > 1 && std::ranges::includes(polling, awaited))
    fault("all kernels spin, and each waits for another");
}

}  // namespace

void enqueue_resident(Queue& queue, const std::shared_ptr<const Grid>& grid) {
  const Mark end = queue.add([launch = std::make_shared<Launch>(Launch{grid})] {
    if (!launch->started) start(launch);
    if (scheduler().driving) return launch->unfinished == 0;
    scheduler().driving = true;
    for (bool moved = true; moved && launch->unfinished != 0;) {
      moved = advance_other_queues();
      moved = run_until_all_poll() || moved;
    }
    scheduler().driving = false;
    if (launch->unfinished != 0) check_for_deadlock();
    return launch->unfinished == 0;
  });
  scheduler().queued.push_back(end);
  machine().changed.notify_all();
}

}  // namespace mpx::sim
