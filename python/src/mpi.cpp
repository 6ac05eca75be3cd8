// The one module that links MPI. The package loads it only under an MPI launcher.
#include "mpx/mpi.hpp"

#include <unistd.h>

#include <cstdlib>

#include "binding.hpp"

namespace mpx::python {
namespace {

// MPI_Finalize waits for all ranks. A process that fails leaves without it, which ends the job.
// Python's own exit handlers are not told the status, and have all run by now.
void finalize(int status, void* process) {
  if (status != 0 || *static_cast<pid_t*>(process) != getpid()) return;
  int done = 0;
  MPI_Finalized(&done);
  if (done == 0) MPI_Finalize();
}

void start() {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  static pid_t process = getpid();
  on_exit(&finalize, &process);
}

Communicator connect(std::optional<MPI_Fint> handle, const CommOptions& options) {
  return from_mpi(handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD, options);
}

}  // namespace
}  // namespace mpx::python

NB_MODULE(_mpi, module) {  // NOLINT: the macro's names and parameters are nanobind's.
  using namespace mpx::python;
  nb::module_::import_("mpx._core");
  module.def("start", &start, WithoutGil());
  module.def("connect", &mpx::python::connect, nb::arg("handle").none(), nb::arg("options"),
             WithoutGil());
}
