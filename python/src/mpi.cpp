// The one module that links MPI. The package loads it only under an MPI launcher.
#include "mpx/mpi.hpp"

#include "binding.hpp"

namespace mpx::python {
namespace {

// Returns whether MPI was not running yet.
bool start() {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return false;
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  return true;
}

void finalize() {
  int done = 0;
  MPI_Finalized(&done);
  if (done == 0) MPI_Finalize();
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
  module.def("finalize", &finalize, WithoutGil());
  module.def("connect", &mpx::python::connect, nb::arg("handle").none(), nb::arg("options"),
             WithoutGil());
}
