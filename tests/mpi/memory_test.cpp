// Memory: none is allocated in the steady state, and counts above 2^31 work.
#include "mpx/mpi.hpp"
#include "oracle/suite.hpp"
#include "support/allocations.hpp"
#include "support/expectations.hpp"

namespace mpx::test {
namespace {

using oracle::Collective;

TEST(Memory, NothingIsAllocatedInTheSteadyState) {
  std::size_t allocations = 0;
  const std::function<bool()> count = [&] { return ++allocations == 0; };
  allocation_hook() = &count;
  from_mpi(MPI_COMM_WORLD);
  EXPECT_GT(allocations, 0) << "the library's allocations are not being counted";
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
  allocation_hook() = nullptr;
}

TEST(Memory, ALackOfItAnywhereInSetUpOrACallReachesEveryRankAtOnce) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size != 2)
    GTEST_SKIP() << "it runs on 2 ranks only, since each failure leaks an MPI communicator";
  std::vector<float> values(100'000);
  for (int point = 0, failed = 1; failed != 0; ++point) {
    int left = point;
    const std::function<bool()> fail = [&] { return left-- == 0; };
    allocation_hook() = rank == 1 ? &fail : nullptr;
    failed = 0;
    try {
      const CommOptions options{.timeout = std::chrono::seconds(60), .ranks_per_host = 1};
      from_mpi(MPI_COMM_WORLD, options).allreduce(Buffer{values.data(), values.size()});
    } catch (const Error& error) {
      failed = error.code() == ErrorCode::system ? 1 : 100;
    }
    allocation_hook() = nullptr;
    MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    ASSERT_THAT(failed, testing::AnyOf(0, 2)) << point;
    ASSERT_TRUE(failed != 0 || point > 20);
  }
}

TEST(Huge, MoreThan2To31ElementsAreRight) {
#ifdef MPX_SANITIZED
  GTEST_SKIP() << "a sanitizer's shadow of it is too large";
#endif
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
