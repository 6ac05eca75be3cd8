// Linked into a copy of mpx-bench, to make ranks faulty through MPI's profiling interface: those
// that MPX_TEST_RANKS lists, or else the last.
//
// Each flips one bit in transit, in the first message of 10,000 bytes or more after skipping
// MPX_TEST_SKIP of them, and with MPX_TEST_EVERY in all later ones too. With MPX_TEST_STALL it
// stops for a minute instead, there or in a long MPI_Allreduce, and with MPX_TEST_SIGNAL it raises
// that. With MPX_TEST_SUM it spoils a long MPI_Allreduce. Ranks in MPX_TEST_SLOW take 5 ms for each
// such message.
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iterator>
#include <list>
#include <sstream>
#include <thread>
#include <vector>

namespace {

bool is_listed(const char* variable, bool or_last) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const char* const list = std::getenv(variable);
  if (list == nullptr) return or_last && rank == size - 1;
  std::istringstream ranks(list);
  return std::count(std::istream_iterator<int>(ranks), {}, rank) != 0;
}

bool is_faulty() {
  static const bool faulty = is_listed("MPX_TEST_RANKS", /*or_last=*/true);
  return faulty;
}

void stall_if_asked() {
  if (const char* const number = std::getenv("MPX_TEST_SIGNAL"))
    std::raise(static_cast<int>(std::strtol(number, nullptr, 10)));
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
  static const bool slow = is_listed("MPX_TEST_SLOW", /*or_last=*/false);
  if (slow && count >= 10'000) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  if (is_faulty() && count >= 10'000 && to_skip-- <= 0 && (every || in_transit.empty())) {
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
  if (is_faulty() && count >= 100) stall_if_asked();
  const int result = PMPI_Allreduce(from, to, count, type, op, comm);
  if (is_faulty() && count >= 10'000 && std::getenv("MPX_TEST_SUM") != nullptr)
    static_cast<unsigned char*>(to)[5003] ^= 0x40;
  return result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
