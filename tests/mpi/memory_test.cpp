// Memory: none is allocated in the steady state, and counts above 2^31 work.
#include <cstdlib>
#include <new>

#include "mpx/mpi.hpp"
#include "oracle/suite.hpp"
#include "support/expectations.hpp"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

// A sanitizer brings its own operator new.
#ifndef MPX_SANITIZED
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}
#endif

namespace mpx::test {
namespace {

using oracle::Collective;

TEST(Memory, NothingIsAllocatedInTheSteadyState) {
  if (allocations == 0) GTEST_SKIP() << "allocations are not counted under a sanitizer";
  for (const Algorithm algorithm :
       {Algorithm::shm, Algorithm::doubling, Algorithm::direct, Algorithm::two_level}) {
    const bool two_level = algorithm == Algorithm::two_level;
    const Communicator comm =
        from_mpi(MPI_COMM_WORLD, {.algorithm = algorithm, .ranks_per_host = two_level ? 2 : 0});
    for (const Collective collective : oracle::all_collectives()) {
      const Wire wire = two_level && collective == Collective::allreduce ? Wire::fp8 : Wire::exact;
      for (const oracle::Problem& problem :
           oracle::suite({collective, DType::bf16, DType::fp32, wire}, comm.size(), 0, 1 << 19)) {
        const oracle::Trial trial(problem, comm.rank());
        trial.run(comm);
        const std::size_t before = allocations;
        trial.run(comm);
        EXPECT_EQ(allocations, before) << describe(problem);
      }
    }
  }
}

TEST(Huge, MoreThan2To31ElementsAreRight) {
  if (allocations == 0) GTEST_SKIP() << "a sanitizer's shadow of it is too large";
  const Communicator first = from_mpi(MPI_COMM_WORLD, {.algorithm = Algorithm::shm});
  const Communicator second = from_mpi(MPI_COMM_WORLD, {.algorithm = Algorithm::direct});
  const Communicator third = from_mpi(MPI_COMM_WORLD, {.algorithm = Algorithm::doubling});
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 8;
  const auto run = [](const Communicator& comm, Collective collective,
                      std::vector<std::size_t> counts) {
    expect_right(comm, {.collective = collective,
                        .ranks = comm.size(),
                        .buffers = {{.count = kCount,
                                     .counts = std::move(counts),
                                     .in = DType::e4m3fn,
                                     .out = DType::e4m3fn,
                                     .period = oracle::kPrimePeriod}},
                        .in_place = true});
  };
  run(first, Collective::allreduce, {});
  run(second, Collective::allreduce, {});
  run(second, Collective::allgather, {3, kCount - 3});
  run(third, Collective::reduce_scatter, {kCount - 1, 1});
}

}  // namespace
}  // namespace mpx::test
