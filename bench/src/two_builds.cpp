// Times two builds of the library in turn in one process, to resolve a 1% change in a small call.
//
//   mpirun -n 2 mpx-two-builds OLD/libmpx.so NEW/libmpx.so
#include <dlfcn.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "job/median.hpp"
#include "mpx/mpx_mpi.h"

namespace mpx::bench {
namespace {

// A communicator's speed depends on where its shared memory lies, so each build has several.
constexpr std::size_t kCommunicators = 12;
constexpr std::size_t kSamples = 200 * kCommunicators;
constexpr std::size_t kCalls = 300;

void demand(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "mpx-two-builds: %s\n", otherwise);
  MPI_Abort(MPI_COMM_WORLD, 2);
  std::abort();
}

class Build {
 public:
  explicit Build(const char* path) : library_(dlopen(path, RTLD_NOW | RTLD_LOCAL)) {
    demand(library_ != nullptr, dlerror());
    allreduce_ = find<decltype(mpx_allreduce)>("mpx_allreduce");
    const auto connect = find<decltype(mpx_comm_from_mpi)>("mpx_comm_from_mpi");
    for (mpx_comm_t& comm : comms_)
      demand(connect(MPI_COMM_WORLD, nullptr, &comm) == MPX_SUCCESS, "the set-up failed");
  }

  // Of a 1 KiB allreduce. Every other call is shorter by `less` elements.
  [[nodiscard]] double seconds(std::size_t sample, std::size_t less) const {
    static std::array<std::uint16_t, 512> data = {};
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t call = 0; call < kCalls; ++call) {
      const mpx_buffer_t buffer = MPX_BUFFER_INIT(data.data(), data.size() - call % 2 * less,
                                                  MPX_DTYPE_BF16, MPX_MEMORY_HOST);
      demand(allreduce_(comms_[sample % kCommunicators], &buffer, &buffer, nullptr, nullptr) ==
                 MPX_SUCCESS,
             "a call failed");
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kCalls;
  }

 private:
  template <class Function>
  Function* find(const char* name) const {
    void* const found = dlsym(library_, name);
    demand(found != nullptr, "that is no build of mpx with MPI");
    return reinterpret_cast<Function*>(found);
  }

  void* library_;
  decltype(mpx_allreduce)* allreduce_ = nullptr;
  std::array<mpx_comm_t, kCommunicators> comms_ = {};
};

void race(const std::array<Build, 2>& builds, const char* calls, std::size_t less) {
  std::vector<double> ratios;
  for (std::size_t sample = 0; sample < kSamples; ++sample) {
    std::array<double, 2> seconds = {};
    for (const std::size_t turn : {0, 1}) {
      const std::size_t which = turn ^ (sample / kCommunicators % 2);
      seconds[which] = builds[which].seconds(sample, less);
    }
    ratios.push_back(seconds[1] / seconds[0]);
  }
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0)
    std::printf("{\"calls\": \"%s\", \"new_over_old\": %.4f}\n", calls, median(ratios));
}

}  // namespace
}  // namespace mpx::bench

int main(int argc, char** argv) {
  using mpx::bench::Build;
  MPI_Init(&argc, &argv);
  mpx::bench::demand(argc == 3, "give the paths of the old and the new libmpx.so");
  const std::array builds = {Build(argv[1]), Build(argv[2])};
  race(builds, "repeated", 0);
  race(builds, "alternating", 16);
  MPI_Finalize();
}
