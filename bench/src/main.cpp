#include <mpi.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <future>
#include <string>
#include <thread>

#include "check/check.hpp"
#include "check/locate.hpp"
#include "cli/cli.hpp"
#include "job/job.hpp"
#include "job/launcher.hpp"
#include "oracle/thread_network.hpp"
#include "replay/replay.hpp"
#include "step/step.hpp"
#include "sweep/sweep.hpp"

namespace mpx::bench {
namespace {

ExitStatus run(Job& job, const Launcher& launcher, int argc, char** argv) {
  std::string arguments;
  for (int i = 1; i < argc; ++i) arguments.append(argv[i]).push_back('\0');
  if (!job.all_same(std::hash<std::string>()(arguments))) {
    throw UsageError("the ranks were given different arguments");
  }
  // The checker reads this before the library can compare it.
  const char* const forced = std::getenv("MPX_ALGORITHM");
  if (!job.all_same(forced != nullptr && *forced != '\0' ? 1 : 0)) {
    throw UsageError("MPX_ALGORITHM is set on some ranks only; Open MPI passes it on with -x");
  }
  ResultPaths known;
  const Command command = parse_command(argc, argv, job.size(), known);
  if (!std::holds_alternative<Notice>(command)) job.refuse_if(launcher.missing_ranks(job.size()));
  if (const auto* sweep = std::get_if<SweepSettings>(&command)) {
    return run_sweep(job, *sweep) ? passed : wrong_result;
  }
  if (const auto* check = std::get_if<CheckSettings>(&command)) {
    return (check->locate ? run_locate : run_check)(job, *check) ? passed : wrong_result;
  }
  if (const auto* step = std::get_if<StepSettings>(&command)) {
    return run_step(job, *step) ? passed : wrong_result;
  }
  if (const auto* replay = std::get_if<ReplaySettings>(&command)) {
    run_replay(job, *replay);
    return passed;
  }
  if (job.is_first()) std::fputs(std::get<Notice>(command).text.c_str(), stdout);
  return passed;
}

// The flags that are needed before MPI_Init, which may fail or never return.
struct Preview {
  ResultPaths paths;
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
};

Preview preview_of(int argc, char** argv) {
  Preview preview;
  try {
    const Command command = parse_command(argc, argv, INT_MAX, preview.paths);
    if (std::holds_alternative<Notice>(command)) return {};
    CommOptions options;
    std::visit(
        [&](const auto& settings) {
          if constexpr (requires { settings.comm; }) options.timeout = settings.comm.timeout;
        },
        command);
    // Only the library parses MPX_TIMEOUT, so a one-rank communicator is asked for it.
    oracle::ThreadNetwork alone(1);
    preview.timeout = Communicator(alone.transport(0), options).timeout();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is thrown again in the run.
  }
  return preview;
}

// MPI_Init waits for all ranks, and has no deadline of its own. A large job may take a while.
void start_mpi(const Preview& preview, const Launcher& launcher, Results& results) {
  std::promise<void> started;
  const std::jthread watch([&, done = started.get_future()] {
    if (done.wait_for(preview.timeout + std::chrono::seconds(20)) == std::future_status::ready)
      return;
    const char* const why = "MPI did not start in time, so some rank has not reached MPI_Init";
    if (launcher.is_first_or_last()) {
      std::fprintf(stderr, "mpx-bench: %s\n", why);
      results.fail({{"error", why}});
    } else {
      std::this_thread::sleep_for(std::chrono::seconds(5));  // Exiting would kill the writers.
    }
    std::_Exit(failed);
  });
  MPI_Init(nullptr, nullptr);
  started.set_value();
}

ExitStatus run_and_report(const Launcher& launcher, Results& results, int argc, char** argv) {
  Witness witness(results);
  Job job(witness);
  try {
    const ExitStatus status = run(job, launcher, argc, argv);
    // MPI_Finalize would wait for the ranks that have stopped.
    if (!witness.left_out().empty()) MPI_Abort(MPI_COMM_WORLD, status);
    return status;
  } catch (const std::exception& error) {
    if (!reaches_every_rank(error) || !witness.left_out().empty()) {
      witness.give_up(error.what(), is_timeout(error));
      witness.end();
    }
    if (job.is_first()) {
      std::fprintf(stderr, "mpx-bench: %s\n", error.what());
      results.fail({{"error", error.what()}});
    }
    return bad_usage;
  }
}

}  // namespace
}  // namespace mpx::bench

int main(int argc, char** argv) {
  using namespace mpx::bench;
  const Preview preview = preview_of(argc, argv);
  Results results(preview.paths);
  const Launcher launcher;
  // Two ranks, since one of them may be on the node that never starts.
  if (launcher.is_first_or_last()) results.begin();
  start_mpi(preview, launcher, results);
  const int status = run_and_report(launcher, results, argc, argv);
  std::fflush(stdout);
  MPI_Finalize();
  return status;
}
