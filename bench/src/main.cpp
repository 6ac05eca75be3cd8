#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>

#include "check/check.hpp"
#include "check/locate.hpp"
#include "cli/cli.hpp"
#include "job/job.hpp"
#include "mpx/error.hpp"
#include "replay/replay.hpp"
#include "step/step.hpp"
#include "sweep/sweep.hpp"

namespace mpx::bench {
namespace {

ExitStatus run(Job& job, int argc, char** argv) {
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
  const Command command = parse_command(argc, argv, job.size());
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

bool reaches_every_rank(const std::exception& error) {
  const auto* own = dynamic_cast<const Error*>(&error);
  if (own == nullptr) return dynamic_cast<const UsageError*>(&error) != nullptr;
  const ErrorCode code = own->code();
  return code == ErrorCode::invalid_argument || code == ErrorCode::mismatch ||
         code == ErrorCode::file;
}

ExitStatus run_and_report(int argc, char** argv) {
  Job job;
  try {
    return run(job, argc, argv);
  } catch (const std::exception& error) {
    if (reaches_every_rank(error)) {
      if (job.is_first()) std::fprintf(stderr, "mpx-bench: %s\n", error.what());
      return bad_usage;
    }
    job.fail(error.what());
  }
}

}  // namespace
}  // namespace mpx::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int status = mpx::bench::run_and_report(argc, argv);
  std::fflush(stdout);
  MPI_Finalize();
  return status;
}
