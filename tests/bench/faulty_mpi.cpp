// Linked into a copy of mpx-bench, to make its last rank faulty through MPI's profiling interface.
//
// It flips one bit in transit, in the first message of 10,000 bytes or more after skipping
// MPX_TEST_SKIP of them, and with MPX_TEST_EVERY in all later ones too. With MPX_TEST_STALL it
// stops for a minute instead, there or in MPI_Allreduce.
#include <mpi.h>

#include <chrono>
#include <cstdlib>
#include <list>
#include <thread>
#include <vector>

namespace {

bool is_last(MPI_Comm comm) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  return rank == size - 1;
}

void stall_if_asked() {
  if (std::getenv("MPX_TEST_STALL") != nullptr)
    std::this_thread::sleep_for(std::chrono::minutes(1));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names.
extern "C" int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  static const char* const skip = std::getenv("MPX_TEST_SKIP");
  static long to_skip = skip != nullptr ? std::strtol(skip, nullptr, 10) : 0;
  static const bool every = std::getenv("MPX_TEST_EVERY") != nullptr;
  static std::list<std::vector<unsigned char>> in_transit;
  if (is_last(comm) && count >= 10'000 && to_skip-- <= 0 && (every || in_transit.empty())) {
    stall_if_asked();
    const auto* bytes = static_cast<const unsigned char*>(data);
    std::vector<unsigned char>& copy = in_transit.emplace_back(bytes, bytes + count);
    copy[5000] ^= 1;
    data = copy.data();
  }
  return PMPI_Isend(data, count, type, peer, tag, comm, request);
}

extern "C" int MPI_Allreduce(const void* from, void* to, int count, MPI_Datatype type, MPI_Op op,
                             MPI_Comm comm) {
  if (is_last(comm)) stall_if_asked();
  return PMPI_Allreduce(from, to, count, type, op, comm);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
