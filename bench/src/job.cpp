#include "job.hpp"

#include <array>
#include <thread>

namespace mpx::bench {

Job::Job() {
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
}

void Job::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  wait(request);
}

void Job::reduce(std::span<double> values, MPI_Op op) const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, op,
                 MPI_COMM_WORLD, &request);
  wait(request);
}

void Job::reduce(std::span<std::uint64_t> values, MPI_Op op) const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_UINT64_T, op,
                 MPI_COMM_WORLD, &request);
  wait(request);
}

bool Job::any(bool value) const { return reduced<std::uint64_t>(value ? 1 : 0, MPI_BOR) != 0; }

bool Job::all_same(std::uint64_t value) const {
  std::array<std::uint64_t, 2> bits = {value, ~value};
  reduce(bits, MPI_BOR);
  return (bits[0] & bits[1]) == 0;
}

std::string Job::first_text(std::string text) const {
  const auto source =
      static_cast<int>(reduced<std::uint64_t>(text.empty() ? size_ : rank_, MPI_MIN));
  if (source == size_) return {};
  text.resize(reduced<std::uint64_t>(rank_ == source ? text.size() : 0, MPI_SUM));
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(text.data(), static_cast<int>(text.size()), MPI_CHAR, source, MPI_COMM_WORLD,
             &request);
  wait(request);
  return text;
}

void Job::refuse_if(const std::string& fault) const {
  const std::string first = first_text(fault);
  if (!first.empty()) throw UsageError(first);
}

// It never sleeps, since a rank that overslept a barrier would be timed as a slow collective.
void Job::wait(MPI_Request& request) const {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0, polls = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    if (polls < 64) {
      ++polls;
    } else if (std::chrono::steady_clock::now() - start < timeout_) {
      std::this_thread::yield();
    } else {
      throw std::runtime_error("timed out waiting for the other ranks between two calls");
    }
  }
}

}  // namespace mpx::bench
