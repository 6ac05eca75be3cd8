// Many seeded random calls, with random delays, on hosts of two ranks.
#include <malloc.h>

#include <fstream>
#include <thread>

#include "mpx/mpi.hpp"
#include "support/elements.hpp"
#include "support/expectations.hpp"

namespace mpx::test {
namespace {

using oracle::Collective;

// Most are small. One in 500 takes several rounds.
oracle::Problem random_problem(std::uint64_t seed, int ranks) {
  std::uint64_t draws = 0;
  const auto draw = [&](std::size_t limit) { return oracle::mix(seed, ++draws) % limit; };
  const Collective collective = oracle::all_collectives()[draw(4)];
  const std::size_t most = draw(500) == 0 ? 1'500'000 : draw(10) == 0 ? 20'000 : 300;
  const bool lossy = collective != Collective::broadcast && draw(4) == 0;
  return {.collective = collective,
          .ranks = ranks,
          .buffers = {{.count = draw(most) / ranks * ranks,
                       .in = kFloatTypes[draw(5)],
                       .out = kFloatTypes[draw(3)],
                       .pattern = most == 300 && draw(20) == 0 ? oracle::Pattern::any_bits
                                                               : oracle::Pattern::wide,
                       .seed = seed,
                       .period = 61}},
          .op = reduces(collective) && draw(2) == 0 ? Op::mean : Op::sum,
          .wire = lossy ? all_wires()[1 + draw(5)] : Wire::exact,
          .root = static_cast<int>(draw(ranks)),
          .in_place = draw(2) == 0,
          .misaligned = true};
}

long resident_bytes() {
  malloc_trim(0);
  long size = 0;
  long resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST(Soak, NoWrongBitAndNoGrowthInMemory) {
#ifdef MPX_SANITIZED
  GTEST_SKIP() << "a sanitizer is slow, and keeps freed memory";
#endif
  constexpr std::uint64_t kCalls = 100'000;
  constexpr std::uint64_t kWarmUp = 20'000;
  const std::array comms = {
      from_mpi(MPI_COMM_WORLD, {.ranks_per_host = 2}),
      from_mpi(MPI_COMM_WORLD, {.algorithm = Algorithm::two_level, .ranks_per_host = 2})};
  const std::size_t scratch = comms[0].scratch_bytes();
  // Scratch becomes resident when it is first touched.
  for (const Communicator& comm : comms) {
    for (const DType dtype : {DType::fp32, DType::e5m2}) {
      Elements data(dtype, 4 << 20);
      for (int lap = 0; lap < 3; ++lap) comm.allreduce(data.buffer());
    }
  }
  const std::uint64_t calls_before = comms[0].counters().calls + comms[1].counters().calls;
  long warm = 0;
  for (std::uint64_t call = 0; call < kCalls; ++call) {
    const Communicator& comm = comms[call % 2];
    const std::uint64_t own = oracle::mix(~call, comm.rank());
    if (own % 50 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own / 50 % 500));
    const oracle::Problem problem = random_problem(call, comm.size());
    oracle::Trial trial(problem, comm.rank());
    const bool flag = trial.run(comm);
    const oracle::Findings findings = trial.verify(oracle::Trial::Scope::all);
    ASSERT_EQ(findings.mismatches, 0) << "call " << call << ": " << findings.first;

    // On a lossy wire the bits are right if they are in bounds, and the same on all ranks.
    std::array<std::int32_t, 4> all = {static_cast<std::int32_t>(trial.hash() >> 33), 0,
                                       findings.expects_flag ? 1 : 0, findings.allows_flag ? 1 : 0};
    all[1] = -all[0];
    MPI_Allreduce(MPI_IN_PLACE, all.data(), all.size(), MPI_INT32_T, MPI_MAX, MPI_COMM_WORLD);
    ASSERT_EQ(all[0], -all[1]) << "call " << call;
    ASSERT_EQ(flag, all[2] != 0 || (flag && all[3] != 0)) << "call " << call;
    if (call == kWarmUp) warm = resident_bytes();
  }
  EXPECT_EQ(comms[0].counters().calls + comms[1].counters().calls, calls_before + kCalls);
  EXPECT_EQ(comms[0].scratch_bytes(), scratch);
  // That is less than one allocation per call. MPI's own pools may still grow.
  const long growth = resident_bytes() - warm;
  EXPECT_LT(growth, 512 << 10);
  std::printf("rank %d grew by %ld bytes\n", comms[0].rank(), growth);
}

}  // namespace
}  // namespace mpx::test
