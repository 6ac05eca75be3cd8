#pragma once

#include <mpi.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <stdexcept>
#include <string>

#include "baselines/nccl_peer.hpp"
#include "data/gpu.hpp"
#include "job/witness.hpp"
#include "mpx/communicator.hpp"

namespace mpx::bench {

enum ExitStatus { passed = 0, wrong_result = 1, bad_usage = 2, failed = 3 };

// A fault in what the user asked for. Every rank throws it, and rank 0 alone prints it.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A wait between two calls has passed its deadline.
class Stall : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Whether every rank throws it, so that none needs to be told.
bool reaches_every_rank(const std::exception& error);
bool is_timeout(const std::exception& error);

// The ranks of this run, and what they tell each other. It goes through MPI and never through mpx,
// so that the library does not judge itself. Every wait has a deadline.
class Job {
 public:
  // All ranks of MPI_COMM_WORLD.
  explicit Job(Witness& witness);
  // Collective over `ranks` of `all`, which become its own in that order. `world` is that of `all`,
  // if it has one.
  Job(const Job& all, const Communicator* world, std::span<const int> ranks);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  // "rank 1 on its-host", among all ranks of the run. `comm` is this job's.
  [[nodiscard]] std::string whereabouts(const Communicator& comm) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  // One of this job's ranks, as the whole run numbers it.
  [[nodiscard]] int in_run(int rank) const { return ranks_[rank]; }
  [[nodiscard]] Witness& witness() const { return witness_; }
  [[nodiscard]] bool is_first() const { return rank_ == 0; }

  // Collective. The job takes the communicator's deadline and device. Where a forced algorithm
  // cannot run, the library falls back, but a run refuses.
  Communicator connect(const CommOptions& options);

  // Null on the host.
  [[nodiscard]] Gpu* gpu() const { return gpu_.get(); }
  [[nodiscard]] Stream stream() const { return gpu_ ? gpu_->stream() : Stream(); }
  [[nodiscard]] Memory memory() const { return gpu_ ? Memory::device : Memory::host; }
  // Collective the first time.
  NcclPeer& nccl(NcclTuning tuning = NcclTuning::usual);

  // These are collective.
  void barrier() const;
  // A barrier that sleeps, so that ranks with nothing to do leave the processors to the others.
  void rest() const;
  void reduce(std::span<double> values, MPI_Op op) const;
  void reduce(std::span<std::uint64_t> values, MPI_Op op) const;
  template <class T>
  [[nodiscard]] T reduced(T value, MPI_Op op) const {
    reduce(std::span(&value, 1), op);
    return value;
  }
  [[nodiscard]] bool any(bool value) const;
  [[nodiscard]] bool all_same(std::uint64_t value) const;
  // Rank r's slice of `values` is from edges[r] to edges[r + 1]. Fills `slices` with each rank's
  // values of this rank's slice.
  void exchange_slices(std::span<const double> values, std::span<const int> edges,
                       std::span<double> slices) const;
  // The text of the lowest rank whose text is not empty.
  [[nodiscard]] std::string first_text(std::string text) const;
  // All ranks' lines, each cut at 255 bytes.
  [[nodiscard]] std::vector<std::string> gather(const std::string& line) const;
  // Throws a UsageError on every rank if any has a fault.
  void refuse_if(const std::string& fault) const;

  // Ends the process if its scope outlasts the timeout. For blocking MPI and NCCL calls.
  class Watchdog {
   public:
    explicit Watchdog(const Job& job);
    Watchdog(const Watchdog&) = delete;
    Watchdog& operator=(const Watchdog&) = delete;
    ~Watchdog() { witness_.has_returned(); }

   private:
    Witness& witness_;
  };

 private:
  void wait(MPI_Request& request, bool resting = false) const;
  template <class T, class Start>
  void in_place(std::span<T> values, const Start& start) const;

  Witness& witness_;
  MPI_Comm comm_ = MPI_COMM_WORLD;
  const Communicator* world_ = nullptr;  // The parent job's, for host names.

  int rank_ = 0;
  int size_ = 0;
  std::vector<int> ranks_;
  std::unique_ptr<Gpu> gpu_;
  std::map<NcclTuning, std::unique_ptr<NcclPeer>> nccl_;
  std::chrono::duration<double> timeout_ = std::chrono::minutes(10);
};

}  // namespace mpx::bench
