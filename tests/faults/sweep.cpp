#include "faults/sweep.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <latch>
#include <thread>

#include "comm/assemble.hpp"
#include "faults/sockets.hpp"
#include "oracle/thread_network.hpp"
#include "support/allocations.hpp"
#include "support/folder.hpp"
#include "support/forwarding.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The header's words, and those of a record or a text that is sent with it.
constexpr std::array<std::size_t, 8> kFlippedBytes = {0, 8, 24, 128, 136, 144, 152, 190};

bool is_about_memory(Fault fault) { return fault >= Fault::lacks_memory_once; }

// One run, as all of its ranks see it.
struct Run {
  Run(Fault kind, int rank, const Layout& ranks, fs::path folder, int point)
      : fault(kind), victim(rank), layout(ranks), directory(std::move(folder)), left(point) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  // Counts a point of the victim's, and says whether the fault comes there.
  bool strikes() {
    if (!armed) return false;
    const bool now = left-- == 0 || (struck && fault == Fault::lacks_memory_for_good);
    if (now) struck = true;
    return now;
  }

  Fault fault;
  int victim;
  const Layout& layout;
  fs::path directory;
  std::atomic<int> left;
  std::atomic<bool> armed = false;
  std::atomic<bool> struck = false;
  std::atomic<int> errors = 0;
  const std::function<bool()> allocation_fails = [this] { return strikes(); };
};

// Keeps the allocations of the tests' own transport from failing.
class Unhooked {
 public:
  Unhooked() = default;
  Unhooked(const Unhooked&) = delete;
  Unhooked& operator=(const Unhooked&) = delete;
  ~Unhooked() { allocation_hook() = hook_; }

 private:
  const std::function<bool()>* hook_ = std::exchange(allocation_hook(), nullptr);
};

class FaultyTransport final : public Forwarding {
 public:
  FaultyTransport(std::shared_ptr<Transport> inner, Run& run, bool is_victim)
      : Forwarding(std::move(inner)), run_(run), is_victim_(is_victim) {}

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    // A communicator's own thread comes here first, and from then on can lack memory too.
    if (is_victim_ && is_about_memory(run_.fault)) allocation_hook() = &run_.allocation_fails;
    const Unhooked unhooked;
    maybe_fail();
    std::vector<Send> sent(sends.begin(), sends.end());
    for (Send& send : sent) maybe_flip(send);
    return Forwarding::post(sent, receives, stream);
  }

  // Once the fault has come, the deadline is a few milliseconds, so that a sweep takes seconds.
  std::vector<int> wait(Batch batch, Stream stream, Deadline deadline) override {
    const Unhooked unhooked;
    maybe_fail();
    while (true) {
      const bool last = run_.struck && !is_about_memory(run_.fault);
      const auto turn = run_.fault == Fault::flips_a_bit && run_.errors == 0 ? 200ms : 3ms;
      std::vector<int> late =
          Forwarding::wait(batch, stream, std::min(deadline, Clock::now() + turn));
      if (late.empty() || last || Clock::now() >= deadline) return late;
    }
  }

 private:
  void maybe_fail() {
    if (!is_victim_ || run_.fault > Fault::dies || !run_.strikes()) return;
    if (run_.fault == Fault::dies) raise(SIGKILL);
    if (run_.fault == Fault::throws) throw std::runtime_error("the cable is cut");
    // Ranks that wait for this one in shared memory have the real deadline.
    for (int turn = 0; turn < 12 && run_.errors == 0; ++turn) std::this_thread::sleep_for(1ms);
  }

  void maybe_flip(Send& send) {
    for (const std::size_t byte : kFlippedBytes) {
      if (!is_victim_ || run_.fault != Fault::flips_a_bit || byte >= send.bytes || !run_.strikes())
        continue;
      flipped_.assign(static_cast<const char*>(send.data), send.bytes);
      flipped_[byte] ^= 1;
      send.data = flipped_.data();
    }
  }

  Run& run_;
  bool is_victim_;
  std::string flipped_;
};

class SweptRank final : public Rank {
 public:
  SweptRank(Run& run, int rank, std::shared_ptr<Transport> all, std::shared_ptr<Transport> pair)
      : run_(run),
        is_victim_(rank == run.victim),
        all_{std::make_shared<FaultyTransport>(std::move(all), run, is_victim_), {}, tiny_chunks()},
        pair_{std::make_shared<FaultyTransport>(std::move(pair), run, is_victim_),
              {},
              tiny_chunks()} {
    directory = run.directory;
    kept_.reserve(2);
  }

  Communicator connect() override { return connect(all_); }
  Communicator connect_pair() override { return connect(pair_); }

  bool under_fault(const std::function<void()>& operation) override {
    std::optional<Error> failure;
    arm(true);
    try {
      operation();
    } catch (const Error& error) {
      failure = error;
    }
    arm(false);
    if (!failure) return true;
    ++run_.errors;
    failed_ = true;
    EXPECT_TRUE(run_.struck || run_.fault == Fault::dies) << failure->what();
    // After a failure in the background, the next call is `aborted`, and quotes it.
    if (is_about_memory(run_.fault) && failure->code() != ErrorCode::system) {
      EXPECT_NE(std::string(failure->what()).find("out of memory"), std::string::npos)
          << failure->what();
    }
    return false;
  }

  // A rank that lacks memory after the last collective tells the others at their next.
  void go_on() {
    for (const Communicator& comm : kept_) {
      if (!failed_ && is_about_memory(run_.fault)) under_fault([&] { comm.barrier(); });
    }
  }

 private:
  Communicator connect(const detail::Parts& parts) {
    const CommOptions options{
        .timeout = 20s, .algorithm = run_.layout.algorithm, .compress = Compress::off};
    return kept_.emplace_back(detail::assemble(parts, options));
  }

  void arm(bool armed) {
    if (!is_victim_) return;
    run_.armed = armed;
    allocation_hook() = armed && is_about_memory(run_.fault) ? &run_.allocation_fails : nullptr;
  }

  Run& run_;
  bool is_victim_;
  bool failed_ = false;
  detail::Parts all_;
  detail::Parts pair_;
  std::vector<Communicator> kept_;
};

std::string host_of(const Run& run, int rank) {
  return "node" + std::to_string(run.layout.hosts[rank]);
}

void run_rank(const Scenario& scenario, SweptRank& rank) {
  try {
    scenario.run(rank);
    rank.go_on();
  } catch (const std::exception& error) {
    allocation_hook() = nullptr;
    ADD_FAILURE() << "it threw " << typeid(error).name() << ": " << error.what();
  }
  allocation_hook() = nullptr;
}

void run_threads(const Scenario& scenario, Run& run) {
  const auto size = static_cast<int>(run.layout.hosts.size());
  oracle::ThreadNetwork all(size, run.layout.unsized, run.layout.unsized != 0);
  std::deque<oracle::ThreadNetwork> pairs;
  for (int first = 0; first < size; first += 2) pairs.emplace_back(std::min(2, size - first));
  std::latch ended(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int index = 0; index < size; ++index) {
    threads.emplace_back([&, index] {
      const std::string host = host_of(run, index);
      SweptRank rank(run, index, all.transport(index, host),
                     pairs[index / 2].transport(index % 2, host));
      run_rank(scenario, rank);
      // No rank may learn of another's failure from its end, which a program can put off.
      if (is_about_memory(run.fault)) ended.arrive_and_wait();
    });
  }
}

void run_processes(const Scenario& scenario, Run& run) {
  constexpr int kHadError = 3;
  const auto size = static_cast<int>(run.layout.hosts.size());
  std::vector<pid_t> children;
  {
    Sockets all(size);
    std::deque<Sockets> pairs;
    for (int first = 0; first < size; first += 2) pairs.emplace_back(std::min(2, size - first));
    std::fflush(stdout);
    for (int index = 0; index < size; ++index) {
      if (children.emplace_back(fork()) != 0) continue;
      alarm(60);
      const std::string host = host_of(run, index);
      SweptRank rank(run, index, all.transport(index, host),
                     pairs[index / 2].transport(index % 2, host));
      for (int other = 0; other < std::ssize(pairs); ++other) {
        if (other != index / 2) pairs[other].close_all_but(-1);
      }
      run_rank(scenario, rank);
      std::fflush(stdout);
      _exit(testing::Test::HasFailure() ? 1 : run.errors > 0 ? kHadError : 0);
    }
  }
  for (int index = 0; index < size; ++index) {
    int status = 0;
    waitpid(children[index], &status, 0);
    if (index == run.victim && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) {
      run.struck = true;
    } else if (WIFEXITED(status) && WEXITSTATUS(status) == kHadError) {
      ++run.errors;
    } else {
      EXPECT_EQ(status, 0) << "rank " << index;
    }
  }
}

}  // namespace

Tally sweep(const Scenario& scenario, Fault fault, const Layout& layout, int victim) {
  const TemporaryFolder folder("/dev/shm");  // Where a sync costs nothing.
  Tally tally;
  for (int saved = 0;; ++tally.points) {
    // What a failed save leaves would give the next one more to do, and so more points.
    if (scenario.has_checkpoint && (saved != 1 || folder.files().size() != 2))
      save_step(folder.path(), 1);
    Run run(fault, victim, layout, folder.path(), tally.points);
    fault == Fault::dies ? run_processes(scenario, run) : run_threads(scenario, run);
    if (scenario.has_checkpoint) {
      EXPECT_NO_THROW(saved = load_step(folder.path()));
    }
    if (testing::Test::HasFailure()) {
      ADD_FAILURE() << "at point " << tally.points << " of rank " << victim;
      return tally;
    }
    if (!run.struck) {
      EXPECT_EQ(run.errors, 0);
      return tally;
    }
    if (run.errors > 0) ++tally.failures;
  }
}

}  // namespace mpx::test
