#include "job/job.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "mpx/error.hpp"
#include "mpx/mpi.hpp"

namespace mpx::bench {

Job::Job() {
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  std::array<char, MPI_MAX_PROCESSOR_NAME> host{};
  int length = 0;
  MPI_Get_processor_name(host.data(), &length);
  MPI_Sendrecv_replace(host.data(), host.size(), MPI_CHAR, (rank_ + 1) % size_, 0,
                       (rank_ + size_ - 1) % size_, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  previous_host_ = host.data();
}

Job::Job(const Job& all, const Communicator& world, std::span<const int> ranks)
    : world_(&world), size_(static_cast<int>(ranks.size())), timeout_(all.timeout_) {
  MPI_Group everyone = MPI_GROUP_NULL;
  MPI_Group own = MPI_GROUP_NULL;
  MPI_Comm_group(all.comm_, &everyone);
  MPI_Group_incl(everyone, size_, ranks.data(), &own);
  const Watchdog watchdog(*this);
  MPI_Comm_create_group(all.comm_, own, /*tag=*/2, &comm_);
  MPI_Group_free(&own);
  MPI_Group_free(&everyone);
  MPI_Comm_rank(comm_, &rank_);
}

Job::~Job() {
  if (world_ != nullptr && std::uncaught_exceptions() == 0) MPI_Comm_free(&comm_);
}

std::string Job::whereabouts(const Communicator& comm) const {
  const Communicator& all = world_ != nullptr ? *world_ : comm;
  return "rank " + std::to_string(all.rank()) + " on " + all.host(all.rank()) +
         (all.device() == Device::cpu() ? "" : ", " + to_string(all.device()));
}

Communicator Job::connect(const CommOptions& options) {
  if (options.device.memory() == Memory::device) {
    std::string fault;
    try {
      cuda_device_count();
    } catch (const Error& error) {
      fault = "rank " + std::to_string(rank_) + ": " + error.what();
    }
    refuse_if(fault);
  }
  const Communicator comm = from_mpi(comm_, options);
  if (options.algorithm == Algorithm::shm && comm.algorithm() != Algorithm::shm) {
    throw UsageError("shared memory is not available; MPX_LOG=info says why");
  }
  timeout_ = comm.timeout();
  if (!gpu_ && comm.device().memory() == Memory::device) gpu_ = open_gpu(comm.device());
  return comm;
}

NcclPeer& Job::nccl(NcclTuning tuning) {
  std::unique_ptr<NcclPeer>& peer = nccl_[tuning];
  if (!peer) peer = connect_nccl_peer(*this, tuning);
  return *peer;
}

Job::Watchdog::Watchdog(const Job& job) {
  std::signal(SIGALRM, [](int /*signal*/) {
    constexpr std::string_view kMessage =
        "mpx-bench: timed out in one of MPI's or NCCL's own collectives\n";
    [[maybe_unused]] const auto ignored = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    _exit(failed);
  });
  alarm(static_cast<unsigned>(std::ceil(std::min(job.timeout_.count(), 1e9))));
}

Job::Watchdog::~Watchdog() { alarm(0); }

void Job::fail(const std::string& reason, bool whole_job) const {
  std::fprintf(stderr, "mpx-bench, rank %d: %s\n", rank_, reason.c_str());
  const int previous = (rank_ + size_ - 1) % size_;
  MPI_Request told = MPI_REQUEST_NULL;
  MPI_Isend(nullptr, 0, MPI_BYTE, (rank_ + 1) % size_, 1, MPI_COMM_WORLD, &told);
  int heard = 0;
  for (int poll = 0; poll < 200; ++poll) {
    MPI_Iprobe(previous, 1, MPI_COMM_WORLD, &heard, MPI_STATUS_IGNORE);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  if (heard == 0 && whole_job) {
    std::fprintf(stderr, "mpx-bench, rank %d: rank %d on %s does not answer\n", rank_, previous,
                 previous_host_.c_str());
  }
  std::this_thread::sleep_for(std::chrono::seconds(1));  // For the others to have their say.
  MPI_Abort(MPI_COMM_WORLD, failed);
  std::_Exit(failed);
}

void Job::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(comm_, &request);
  wait(request);
}

void Job::rest() const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(comm_, &request);
  try {
    wait(request, /*resting=*/true);
  } catch (const std::runtime_error& error) {
    fail(error.what(), /*whole_job=*/false);
  }
}

void Job::reduce(std::span<double> values, MPI_Op op) const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, op,
                 comm_, &request);
  wait(request);
}

void Job::reduce(std::span<std::uint64_t> values, MPI_Op op) const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_UINT64_T, op,
                 comm_, &request);
  wait(request);
}

void Job::exchange_slices(std::span<const double> values, std::span<const int> edges,
                          std::span<double> slices) const {
  const std::vector<int> own(size_, edges[rank_ + 1] - edges[rank_]);
  std::vector<int> sizes(size_);
  std::vector<int> places(size_);
  for (int rank = 0; rank < size_; ++rank) {
    sizes[rank] = edges[rank + 1] - edges[rank];
    places[rank] = rank * own[rank];
  }
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ialltoallv(values.data(), sizes.data(), edges.data(), MPI_DOUBLE, slices.data(), own.data(),
                 places.data(), MPI_DOUBLE, comm_, &request);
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
  MPI_Ibcast(text.data(), static_cast<int>(text.size()), MPI_CHAR, source, comm_, &request);
  wait(request);
  return text;
}

void Job::refuse_if(const std::string& fault) const {
  const std::string first = first_text(fault);
  if (!first.empty()) throw UsageError(first);
}

// It seldom sleeps, since a rank that overslept a barrier would be timed as a slow collective.
// One that rests outwaits those at work, who know more about a stall.
void Job::wait(MPI_Request& request, bool resting) const {
  const auto start = std::chrono::steady_clock::now();
  const auto limit = resting ? 2 * timeout_ : timeout_;
  for (int done = 0, polls = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    if (polls < 64) {
      ++polls;
    } else if (std::chrono::steady_clock::now() - start < limit) {
      resting ? std::this_thread::sleep_for(std::chrono::milliseconds(1))
              : std::this_thread::yield();
    } else {
      throw std::runtime_error("timed out waiting for the other ranks between two calls");
    }
  }
}

}  // namespace mpx::bench
