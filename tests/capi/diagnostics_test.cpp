// Long waits, dumps and comparisons through the C API.
#include <thread>

#include "capi/fixture.hpp"
#include "support/folder.hpp"

namespace mpx::test {
namespace {

TEST_F(CApi, ComparesBuffersAndNamesTheOddRank) {
  Floats values(1000, 1);
  const mpx_buffer_t buffer = view(values);
  int differ = -1;
  std::vector<std::uint8_t> outliers(size, 9);
  ASSERT_OK(mpx_compare(comm, &buffer, 1, nullptr, &differ, outliers.data()));
  EXPECT_EQ(differ, 0);
  EXPECT_THAT(outliers, testing::Each(0));
  if (last()) values[500] = 2;
  ASSERT_OK(mpx_compare(comm, &buffer, 1, nullptr, &differ, outliers.data()));
  EXPECT_EQ(differ, size > 1 ? 1 : 0);
  for (int other = 0; other < size; ++other)
    EXPECT_EQ(outliers[other] != 0, size == 2 || (size > 2 && other == size - 1));
  EXPECT_FAILS(mpx_compare(comm, &buffer, 1, nullptr, last() ? nullptr : &differ, nullptr),
               MPX_ERROR_INVALID_ARGUMENT, "differ");
}

TEST_F(CApi, ReportsALongWaitAndDumpsTheHistory) {
  const TemporaryFolder folder;
  mpx_comm_options_t options = MPX_COMM_OPTIONS_INIT;
  options.warn_after = 0.02;
  mpx_comm_t watched = nullptr;
  ASSERT_OK(mpx_comm_from_mpi(MPI_COMM_WORLD, &options, &watched));
  const auto owner = owned(watched, mpx_comm_destroy);
  std::string calls;
  const auto note = [](const mpx_long_wait_t* wait, void* context) {
    if (wait->late_length > 0 && wait->seconds >= 0.02)
      *static_cast<std::string*>(context) += wait->call;
  };
  ASSERT_OK(mpx_set_long_wait_handler(note, &calls));
  MPI_Barrier(MPI_COMM_WORLD);
  if (last()) std::this_thread::sleep_for(std::chrono::milliseconds(700));
  ASSERT_OK(mpx_barrier(watched, nullptr, nullptr));
  ASSERT_OK(mpx_set_long_wait_handler(nullptr, nullptr));
  if (!last()) {
    EXPECT_THAT(calls, testing::StartsWith("barrier #1"));
  }
  ASSERT_OK(mpx_dump_history(folder.path().c_str()));
  EXPECT_GE(folder.files().size(), 2);
  EXPECT_FAILS(mpx_dump_history("/dev/null/x"), MPX_ERROR_FILE, "cannot write to /dev/null/x");
}

}  // namespace
}  // namespace mpx::test
