// Runs the tests on every rank of an mpirun. Only rank 0 reports what passes. A last
// argument "multiple" asks MPI for that thread level.
#include <gtest/gtest.h>
#include <mpi.h>

#include <string_view>

int main(int argc, char** argv) {
  int provided = 0;
  const bool multiple = argv[argc - 1] == std::string_view("multiple");
  MPI_Init_thread(&argc, &argv, multiple ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED, &provided);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  GTEST_FLAG_SET(brief, rank != 0);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
