#include <climits>
#include <cstdio>
#include <exception>
#include <optional>
#include <string>

#include "flags.hpp"
#include "mpx/mpi.hpp"
#include "text.hpp"
#include "trainer.hpp"

namespace {

// Whether every rank gets this error, so that one can print it and all can leave together.
bool is_shared(const mpx::Error& error) {
  const mpx::ErrorCode code = error.code();
  return code != mpx::ErrorCode::timeout && code != mpx::ErrorCode::transport &&
         code != mpx::ErrorCode::system;
}

int run(int argc, char** argv) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  train::Flags flags;
  std::optional<train::Text> text;
  std::string fault;
  try {
    flags = train::parse_flags(argc, argv);
    if (!flags.help) text.emplace(flags.texts);
  } catch (const std::exception& error) {
    fault = error.what();
  }
  int first_fault = fault.empty() ? INT_MAX : rank;
  MPI_Allreduce(MPI_IN_PLACE, &first_fault, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (rank == first_fault) std::fprintf(stderr, "train: %s\n", fault.c_str());
  if (first_fault != INT_MAX) return 2;

  try {
    if (flags.help && rank == 0) std::fputs(train::usage(), stdout);
    if (!flags.help) train::Trainer(mpx::from_mpi(MPI_COMM_WORLD), flags, *text).run();
    return 0;
  } catch (const mpx::Error& error) {
    if (rank == 0 || !is_shared(error)) std::fprintf(stderr, "train: %s\n", error.what());
    if (!is_shared(error)) MPI_Abort(MPI_COMM_WORLD, 1);
    return 1;
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int status = run(argc, argv);
  MPI_Finalize();
  return status;
}
