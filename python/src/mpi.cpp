// The one module that links MPI. The package loads it only under an MPI launcher.
#include "mpx/mpi.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "binding.hpp"
#include "mpx/error.hpp"
#include "mpx/interrupt.hpp"

namespace mpx::python {
namespace {

pid_t starter = 0;  // The process in which this module started MPI.

// Those with calls in the background when Python exited. They are never destroyed.
std::vector<Communicator>& unfinished() {
  static auto* const communicators = new std::vector<Communicator>;
  return *communicators;
}

// MPI_Finalize waits for all ranks. A process that fails leaves without it, which ends the job.
// Python's own exit handlers are not told the status, and have all run by now.
void finalize(int status, void* /*unused*/) {
  if (starter != getpid()) return;
  if (status != 0) set_interrupt_check([] { return true; });
  try {
    for (const Communicator& comm : unfinished()) comm.drain();
  } catch (const Error&) {
    return;
  }
  int done = 0;
  MPI_Finalized(&done);
  if (status == 0 && done == 0) MPI_Finalize();
}

// MPI_Finalize calls it first, whoever calls that. After a failure, a peer may never get there.
int limit_finalize(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  if (!calls->exiting || !calls->failed) return MPI_SUCCESS;
  std::fflush(nullptr);
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    std::fputs("mpx: this rank exits after a failure, and others have not; ending the job\n",
               stderr);
    _exit(EXIT_FAILURE);
  }).detach();
  return MPI_SUCCESS;
}

void start() {
  int started = 0;
  int done = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&done);
  if (done != 0) throw Error(ErrorCode::invalid_argument, "mpx.init: MPI has been finalized");
  if (started == 0) {
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    starter = getpid();
    on_exit(&finalize, nullptr);
  }
  [[maybe_unused]] static const int kOnce = [] {
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, limit_finalize, &key, nullptr);
    return MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  }();
}

Communicator connect(std::optional<MPI_Fint> handle, const CommOptions& options) {
  return from_mpi(handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD, options);
}

// Whether MPI outlives Python. If so, the exit status decides whether the communicator's calls are
// waited for, and `needs` is kept for good.
bool finish_after_python(const Communicator& comm, const nb::handle& needs) {
  if (starter != getpid()) return false;
  needs.inc_ref();
  unfinished().push_back(comm);
  return true;
}

}  // namespace
}  // namespace mpx::python

NB_MODULE(_mpi, module) {  // NOLINT: the macro's names and parameters are nanobind's.
  using namespace mpx::python;
  calls = static_cast<Calls*>(
      nb::cast<nb::capsule>(nb::module_::import_("mpx._core").attr("calls")).data());
  module.def("start", &start, WithoutGil());
  module.def("connect", &mpx::python::connect, nb::arg("handle").none(), nb::arg("options"),
             Collective());
  module.def("finish_after_python", &finish_after_python);
}
