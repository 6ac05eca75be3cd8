// Programs that need a whole MPI lifetime each, or do not end well. Each rank prints what happened,
// and scenarios_test.cpp judges it.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "mpx/mpi.hpp"
#include "mpx/mpx.hpp"

namespace {

using namespace std::chrono_literals;

void report(const std::string& what, const std::function<void()>& call) {
  std::string outcome = "ok";
  try {
    call();
  } catch (const mpx::Error& error) {
    outcome = "error " + std::to_string(static_cast<int>(error.code())) + ": " + error.what();
  }
  std::fputs((what + ": " + outcome + "\n").c_str(), stdout);
  std::fflush(stdout);
}

void lifetime() {
  report("before init", [] { mpx::from_mpi(MPI_COMM_WORLD); });
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  std::thread([] { report("other thread", [] { mpx::from_mpi(MPI_COMM_WORLD); }); }).join();
  static const mpx::Communicator until_exit = mpx::from_mpi(MPI_COMM_WORLD);
  const mpx::Communicator comm =
      mpx::from_mpi(MPI_COMM_WORLD, {.algorithm = mpx::Algorithm::direct});
  MPI_Finalize();
  report("call after finalize", [&] { comm.barrier(); });
  report("after finalize", [] { mpx::from_mpi(MPI_COMM_WORLD); });
}

// Rank 1 stops in some way, well inside a long allreduce.
void stop_in_a_call(const std::string& how) {
  MPI_Init(nullptr, nullptr);
  {
    const mpx::Communicator comm = mpx::from_mpi(MPI_COMM_WORLD, {.timeout = 2s});
    std::vector<float> data(4 << 20);
    if (comm.rank() == 1) {
      std::signal(
          SIGALRM, how == "killed" ? +[](int) { std::raise(SIGKILL); } : +[](int) { sleep(4); });
      ualarm(100'000, 0);
    }
    const std::string rank = "rank " + std::to_string(comm.rank());
    report(rank, [&] {
      for (int call = 0; call < 100'000; ++call) comm.allreduce({data.data(), data.size()});
    });
    // Whatever still arrives must not reach the caller's buffer.
    std::fill(data.begin(), data.end(), 7.0F);
    for (int poll = 0, found = 0; how != "killed" && poll < 300; ++poll) {
      MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
      std::this_thread::sleep_for(10ms);
    }
    if (std::count(data.begin(), data.end(), 7.0F) == std::ssize(data))
      report(rank + " buffer", [] {});
    report(rank + " next", [&] { comm.barrier(); });
  }
  report("destroyed", [] {});
  if (how == "killed") _exit(0);
  MPI_Finalize();
}

// Long allreduces until one fails. Rank `victim` raises `signal` well inside one, unless that is 0.
void run_until_failure(const std::string& folder, int victim, int signal) {
  static int raised = signal;
  MPI_Init(nullptr, nullptr);
  {
    const mpx::Communicator comm = mpx::from_mpi(MPI_COMM_WORLD, {.timeout = 2s});
    const std::string rank = "rank " + std::to_string(comm.rank());

    std::vector<float> data(4 << 20);
    if (comm.rank() == victim && signal != 0) {
      std::signal(SIGALRM, [](int) { std::raise(raised); });
      ualarm(300'000, 0);
    }
    // A rank whose link is cut cannot reach mpirun's output, so each has a file.
    if (std::freopen((folder + "/" + rank).c_str(), "w", stdout) == nullptr) _exit(2);
    report("process " + std::to_string(getpid()), [] {});
    auto start = std::chrono::steady_clock::now();
    report(rank, [&] {
      for (;; start = std::chrono::steady_clock::now()) comm.allreduce({data.data(), data.size()});
    });
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    std::printf("seconds %f\n", taken.count());
  }
  std::ifstream maps("/proc/self/maps");
  const std::string mapped(std::istreambuf_iterator<char>(maps), {});
  if (mapped.find("memfd:mpx") == std::string::npos) report("no shared memory", [] {});
  std::this_thread::sleep_for(1s);  // For the others to have their say.
  _exit(1);
}

bool shorten_receives = false;

void truncate_a_message() {
  MPI_Init(nullptr, nullptr);
  const mpx::Communicator comm =
      mpx::from_mpi(MPI_COMM_WORLD, {.timeout = 2s, .ranks_per_host = 1});
  shorten_receives = comm.rank() == 0;
  report("rank " + std::to_string(comm.rank()), [&] { comm.barrier(); });
  MPI_Finalize();
}

void late_for_set_up() {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank != 2)
    report("rank " + std::to_string(rank), [] { mpx::from_mpi(MPI_COMM_WORLD, {.timeout = 2s}); });
  std::this_thread::sleep_for(rank == 2 ? 4s : 1s);
  _exit(0);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int MPI_Irecv(  // NOLINT: its names are MPI's.
    void* data, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
    MPI_Request* request) {
  return PMPI_Irecv(data, shorten_receives ? 8 : count, type, from, tag, comm, request);
}

int main(int argc, char** argv) {
  const std::string name = argc > 1 ? argv[1] : "";
  if (name == "lifetime") lifetime();
  if (name == "asleep" || name == "killed") stop_in_a_call(name);
  if (name == "fail" && argc == 5)
    run_until_failure(argv[2], std::stoi(argv[3]), std::stoi(argv[4]));
  if (name == "truncated") truncate_a_message();
  if (name == "late") late_for_set_up();
}
