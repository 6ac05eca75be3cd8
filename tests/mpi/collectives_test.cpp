// The collectives between real processes.
#include <thread>

#include "mpx/mpi.hpp"
#include "oracle/suite.hpp"
#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/variable.hpp"

namespace mpx::test {
namespace {

class OverMpi : public testing::TestWithParam<Algorithm> {
 protected:
  static Communicator connect(MPI_Comm comm = MPI_COMM_WORLD) {
    return from_mpi(comm, {.timeout = std::chrono::seconds(120), .algorithm = GetParam()});
  }
};
INSTANTIATE_TEST_SUITE_P(By, OverMpi,
                         testing::Values(Algorithm::shm, Algorithm::doubling, Algorithm::direct),
                         [](const auto& instance) {
                           return std::string(to_string(instance.param));
                         });

TEST_P(OverMpi, EveryCollectiveGetsTheContractsBits) {
  const Communicator comm = connect();
  EXPECT_EQ(comm.algorithm(), GetParam());
  for (const oracle::Collective collective : oracle::all_collectives()) {
    const DType dtype = all_dtypes()[(comm.size() + static_cast<int>(collective)) % 5];
    for (const oracle::Problem& problem :
         oracle::suite({collective, dtype}, comm.size(), 1, 2 << 20)) {
      expect_right(comm, problem);
    }
  }
}

TEST_P(OverMpi, AMismatchIsAnErrorOnAllRanks) {
  const Communicator comm = connect();
  if (comm.size() == 1) GTEST_SKIP() << "one rank cannot disagree";
  Elements data(DType::bf16, comm.rank() == 1 ? 1'000'000 : 10);
  EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { comm.allreduce(data.buffer()); }),
              testing::HasSubstr("rank 1 has 1000000"));
  expect_usable(comm);
}

TEST_P(OverMpi, ASubCommunicatorWorksAfterItsSourceIsFreed) {
  const Communicator world = connect();
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank() % 2, -world.rank(), &half);
  const Communicator comm = connect(half);
  MPI_Comm_free(&half);
  EXPECT_EQ(comm.size(), (world.size() + 1 - world.rank() % 2) / 2);
  expect_usable(comm);
  expect_usable(world);
  expect_usable(connect(MPI_COMM_SELF));
}

TEST_P(OverMpi, TwoCommunicatorsRunOnTwoThreads) {
  const std::array comms = {connect(), connect()};
  const auto work = [](const Communicator& comm) {
    for (int i = 0; i < 20; ++i) expect_usable(comm);
  };
  const std::jthread other(work, comms[0]);
  work(comms[1]);
}

TEST_P(OverMpi, TenThousandTinyCallsFinishOnFewCores) {
  const Communicator comm = connect();
  for (int call = 0; call < 10'000; ++call) {
    int value = call + comm.rank();
    comm.allreduce({&value, 1, DType::int32});
    ASSERT_EQ(value, comm.size() * call + comm.size() * (comm.size() - 1) / 2);
  }
}

TEST_P(OverMpi, TheProgramsOwnMessagesAdvanceAndStayApart) {
  const Communicator comm = connect();
  if (comm.size() == 1) GTEST_SKIP() << "it takes two ranks";
  // Rank 1 reaches the barrier only once rank 0, which is already in it, has received.
  std::vector<int> message(1 << 20, comm.rank());
  MPI_Request request = MPI_REQUEST_NULL;
  if (comm.rank() == 0)
    MPI_Irecv(message.data(), 1 << 20, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD,
              &request);
  expect_usable(comm);
  if (comm.rank() == 1) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    MPI_Ssend(message.data(), 1 << 20, MPI_INT, 0, 0, MPI_COMM_WORLD);
  }
  comm.barrier();
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_EQ(message.back(), std::max(comm.rank(), 1));
}

TEST_P(OverMpi, AnAsynchronousCallAdvancesWhileTheProgramIsInMpi) {
  int level = 0;
  MPI_Query_thread(&level);
  if (level != MPI_THREAD_MULTIPLE) GTEST_SKIP() << "it takes MPI_THREAD_MULTIPLE";
  const Communicator comm = connect();
  std::vector<int> values(1 << 20, 1);
  const Buffer buffer{values.data(), values.size(), DType::int32};
  // Rank 0 enters MPI's barrier with its call open, and the others only when theirs has ended.
  const Result call = comm.allreduce(buffer, {.async = comm.rank() == 0});
  MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_FALSE(call.found_inf());
  EXPECT_EQ(values, std::vector(1 << 20, comm.size()));
}

TEST_P(OverMpi, ScratchIsAtMost16MiB) { EXPECT_LE(connect().scratch_bytes(), 16 << 20); }

TEST(FromMpi, ALongRefusalTravelsInMessagesOfTheLengthThatIsSet) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const std::string reason(5000, 'x');
  const Variable length("MPX_MPI_MESSAGE_BYTES", "4K");
  const CommOptions options{.timeout = std::chrono::seconds(60),
                            .refusal = rank == 0 ? reason : ""};
  EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { from_mpi(MPI_COMM_WORLD, options); }),
              testing::HasSubstr(reason));
}

TEST(FromMpi, RefusesANullCommunicator) {
  EXPECT_THAT(error_of(ErrorCode::invalid_argument, [] { from_mpi(MPI_COMM_NULL); }),
              testing::HasSubstr("MPI_COMM_NULL"));
}

}  // namespace
}  // namespace mpx::test
