// Linked into a copy of mpx-bench. Through MPI's profiling interface, it flips one bit in transit:
// in the first message of 10,000 bytes or more that the last rank sends after skipping
// MPX_TEST_SKIP of them. With MPX_TEST_EVERY set, it does so in all later ones too.
#include <mpi.h>

#include <cstdlib>
#include <list>
#include <vector>

extern "C" int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  static const char* const skip = std::getenv("MPX_TEST_SKIP");
  static long to_skip = skip != nullptr ? std::strtol(skip, nullptr, 10) : 0;
  static const bool every = std::getenv("MPX_TEST_EVERY") != nullptr;
  static std::list<std::vector<unsigned char>> in_transit;
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  if (rank == size - 1 && type == MPI_BYTE && count >= 10'000 && to_skip-- <= 0 &&
      (every || in_transit.empty())) {
    const auto* bytes = static_cast<const unsigned char*>(data);
    std::vector<unsigned char>& copy = in_transit.emplace_back(bytes, bytes + count);
    copy[5000] ^= 1;
    data = copy.data();
  }
  return PMPI_Isend(data, count, type, peer, tag, comm, request);
}
