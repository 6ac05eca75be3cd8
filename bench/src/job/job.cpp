#include "job/job.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <thread>

#include "mpx/error.hpp"
#include "mpx/mpi.hpp"

namespace mpx::bench {

bool reaches_every_rank(const std::exception& error) {
  const auto* own = dynamic_cast<const Error*>(&error);
  if (own == nullptr) return dynamic_cast<const UsageError*>(&error) != nullptr;
  const ErrorCode code = own->code();
  return code == ErrorCode::invalid_argument || code == ErrorCode::mismatch ||
         code == ErrorCode::file;
}

bool is_timeout(const std::exception& error) {
  const auto* own = dynamic_cast<const Error*>(&error);
  return own != nullptr ? own->code() == ErrorCode::timeout
                        : dynamic_cast<const Stall*>(&error) != nullptr;
}

Job::Job(Witness& witness)
    : witness_(witness),
      rank_(witness.mailbox().rank()),
      size_(witness.mailbox().size()),
      ranks_(size_) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
}

Job::Job(const Job& all, const Communicator* world, std::span<const int> ranks)
    : witness_(all.witness_),
      world_(world),
      size_(static_cast<int>(ranks.size())),
      timeout_(all.timeout_) {
  for (const int rank : ranks) ranks_.push_back(all.in_run(rank));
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
  if (comm_ != MPI_COMM_WORLD && std::uncaught_exceptions() == 0) MPI_Comm_free(&comm_);
}

std::string Job::whereabouts(const Communicator& comm) const {
  const Communicator& all = world_ != nullptr ? *world_ : comm;
  return "rank " + std::to_string(in_run(rank_)) + " on " + all.host(all.rank()) +
         (all.device() == Device::cpu() ? "" : ", " + to_string(all.device()));
}

Communicator Job::connect(const CommOptions& options) {
  if (options.timeout) timeout_ = *options.timeout;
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

Job::Watchdog::Watchdog(const Job& job) : witness_(job.witness_) {
  const std::chrono::duration<double> limit(std::min(job.timeout_.count(), 1e9));
  witness_.expect_return_by(Witness::Clock::now() +
                            std::chrono::ceil<Witness::Clock::duration>(limit));
}

// MPI works on a copy. If the wait fails the copy is leaked, since MPI may still write to it.
template <class T, class Start>
void Job::in_place(std::span<T> values, const Start& start) const {
  auto copy = std::make_unique<std::vector<T>>(values.begin(), values.end());
  MPI_Request request = MPI_REQUEST_NULL;
  start(copy->data(), static_cast<int>(copy->size()), &request);
  try {
    wait(request);
  } catch (...) {
    static auto& abandoned = *new std::vector<decltype(copy)>;
    abandoned.push_back(std::move(copy));
    throw;
  }
  std::ranges::copy(*copy, values.begin());
}

void Job::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(comm_, &request);
  wait(request);
}

void Job::rest() const {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(comm_, &request);
  wait(request, /*resting=*/true);
}

void Job::reduce(std::span<double> values, MPI_Op op) const {
  in_place(values, [&](double* data, int count, MPI_Request* request) {
    MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_DOUBLE, op, comm_, request);
  });
}

void Job::reduce(std::span<std::uint64_t> values, MPI_Op op) const {
  in_place(values, [&](std::uint64_t* data, int count, MPI_Request* request) {
    MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_UINT64_T, op, comm_, request);
  });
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
  in_place(std::span(text), [&](char* data, int count, MPI_Request* request) {
    MPI_Ibcast(data, count, MPI_CHAR, source, comm_, request);
  });
  return text;
}

std::vector<std::string> Job::gather(const std::string& line) const {
  constexpr std::size_t kRoom = 256;
  std::string all(kRoom * size_, '\0');
  line.copy(&all[kRoom * rank_], kRoom - 1);
  in_place(std::span(all), [&](char* data, int /*count*/, MPI_Request* request) {
    MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, data, kRoom, MPI_CHAR, comm_, request);
  });
  std::vector<std::string> lines(size_);
  for (int rank = 0; rank < size_; ++rank) lines[rank] = &all[kRoom * rank];
  return lines;
}

void Job::refuse_if(const std::string& fault) const {
  const std::string first = first_text(fault);
  if (!first.empty()) throw UsageError(first);
}

// Spins unless `resting`, since leaving a barrier late would be timed as a slow collective. A
// resting rank waits twice as long, so that the working ranks, which know more, report a stall.
void Job::wait(MPI_Request& request, bool resting) const {
  const auto start = std::chrono::steady_clock::now();
  const auto limit = resting ? 2 * timeout_ : timeout_;
  for (int done = 0, polls = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    if (polls < 64) {
      ++polls;
    } else if (std::chrono::steady_clock::now() - start < limit && !Witness::is_called()) {
      resting ? std::this_thread::sleep_for(std::chrono::milliseconds(1))
              : std::this_thread::yield();
    } else {
      break;
    }
  }
  if (request != MPI_REQUEST_NULL || Witness::is_called())
    throw Stall("timed out waiting for the other ranks between two calls");
}

}  // namespace mpx::bench
