#include <mutex>
#include <string>
#include <thread>

#include "backoff.hpp"
#include "link.hpp"
#include "mpx/error.hpp"
#include "mpx/mpi.hpp"
#include "reduce/arguments.hpp"
#include "roster.hpp"
#include "settings.hpp"

namespace mpx {
namespace {

using detail::Backoff;

constexpr int kTag = 0;
constexpr int kSpins = 32;  // A poll of MPI is itself a short pause.

void check(int result, const char* function) {
  if (result == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  throw Error(ErrorCode::transport, std::string(function) + ": " + text.substr(0, length));
}

// Over TCP, Open MPI sends 64 KiB or more only once the receiver has answered. That answer waits
// behind the receiver's own data, so the two directions of a link would take turns.
template <class Use>
void in_parts(std::size_t bytes, const Use& use) {
  constexpr std::size_t kLongest = std::size_t{63} << 10;
  for (std::size_t at = 0; at < bytes; at += kLongest)
    use(at, static_cast<int>(std::min(kLongest, bytes - at)));
}

bool finalized() {
  int done = 0;
  MPI_Finalized(&done);
  return done != 0;
}

// Decides whether this thread may call MPI now, and keeps mpx's own threads to one at a time.
class Gate {
 public:
  Gate() {
    int started = 0;
    MPI_Initialized(&started);
    if (started == 0) detail::refuse("from_mpi: MPI is not running; call MPI_Init first");
    if (finalized()) detail::refuse("from_mpi: MPI has been finalized");
    MPI_Query_thread(&level_);
    int main_thread = 0;
    MPI_Is_thread_main(&main_thread);
    if (level_ < MPI_THREAD_SERIALIZED && main_thread == 0) {
      detail::refuse(std::string("from_mpi: ") + std::string(kWrongThread));
    }
  }

  [[nodiscard]] bool is_open() const { return right_thread() && !finalized(); }

  [[nodiscard]] bool takes_threads_at_once() const { return level_ == MPI_THREAD_MULTIPLE; }

  void require_open() const {
    if (!right_thread()) throw Error(ErrorCode::transport, kWrongThread);
    if (finalized()) throw Error(ErrorCode::transport, "MPI has been finalized");
  }

  // No call that mpx makes under the lock blocks.
  [[nodiscard]] std::unique_lock<std::mutex> lock() const {
    static std::mutex mutex;
    return level_ == MPI_THREAD_SERIALIZED ? std::unique_lock(mutex)
                                           : std::unique_lock<std::mutex>();
  }

 private:
  static constexpr const char* kWrongThread =
      "only the thread that started MPI may call it; ask MPI_Init_thread for "
      "MPI_THREAD_SERIALIZED or more";

  [[nodiscard]] bool right_thread() const {
    return level_ >= MPI_THREAD_SERIALIZED || std::this_thread::get_id() == thread_;
  }

  int level_ = MPI_THREAD_SINGLE;
  std::thread::id thread_ = std::this_thread::get_id();
};

// Returns false if the deadline passes first.
bool complete(const Gate& gate, std::span<MPI_Request> requests, Transport::Deadline deadline) {
  for (Backoff backoff(kSpins);;) {
    int done = 0;
    {
      const auto lock = gate.lock();
      check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done,
                        MPI_STATUSES_IGNORE),
            "MPI_Testall");
    }
    if (done != 0) return true;
    if (backoff.pause().count() != 0 && Backoff::Clock::now() >= deadline) return false;
  }
}

// MPI does not say which rank a duplication waits for. So each rank that gave up tells the next,
// and the one that hears nothing has found a late rank. Only these empty messages ever go over the
// program's own communicator, whose collectives are stuck by then anyway.
[[noreturn]] void call_the_roll(const Gate& gate, MPI_Comm comm, const detail::Roster& roster) {
  constexpr int kRollTag = 32767;  // The largest that every MPI has.
  const int previous = (roster.rank + roster.size - 1) % roster.size;
  MPI_Request heard = MPI_REQUEST_NULL;
  {
    const auto lock = gate.lock();
    MPI_Request told = MPI_REQUEST_NULL;
    MPI_Isend(nullptr, 0, MPI_BYTE, (roster.rank + 1) % roster.size, kRollTag, comm, &told);
    MPI_Request_free(&told);
    MPI_Irecv(nullptr, 0, MPI_BYTE, previous, kRollTag, comm, &heard);
  }
  const auto grace =
      std::min<std::chrono::nanoseconds>(roster.timeout / 4, std::chrono::seconds(5));
  std::vector<int> late = {previous};
  if (complete(gate, {&heard, 1}, Backoff::Clock::now() + grace)) {
    late.clear();
    for (int rank = 0; rank < roster.size; ++rank) {
      if (rank != roster.rank && (rank != previous || roster.size == 2)) late.push_back(rank);
    }
  } else {
    const auto lock = gate.lock();
    MPI_Cancel(&heard);
    MPI_Request_free(&heard);
  }
  try {
    roster.throw_timeout(late);
  } catch (const Error& error) {
    throw Error(error.code(), std::string("from_mpi: ") + error.what());
  }
}

class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm comm, std::chrono::nanoseconds timeout) {
    if (comm == MPI_COMM_NULL) detail::refuse("from_mpi: the communicator is MPI_COMM_NULL");
    const auto duplicate = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    {
      const auto lock = gate_.lock();
      int inter = 0;
      check(MPI_Comm_test_inter(comm, &inter), "MPI_Comm_test_inter");
      if (inter != 0) detail::refuse("from_mpi: intercommunicators are not supported");
      MPI_Comm_rank(comm, &rank_);
      MPI_Comm_size(comm, &size_);
      check(MPI_Comm_idup(comm, duplicate.get(), &request), "MPI_Comm_idup");
    }
    if (!complete(gate_, {&request, 1}, Backoff::Clock::now() + timeout)) {
      detail::keep_forever(duplicate);  // It cannot be cancelled, so MPI may yet write the handle.
      call_the_roll(gate_, comm, {rank_, size_, timeout, {}});
    }
    comm_ = *duplicate;
    const auto lock = gate_.lock();
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  ~MpiTransport() override {
    // Late messages may still come to an aborted communicator, and must not reach its successor.
    if (aborted_ || !gate_.is_open()) return;
    const auto lock = gate_.lock();
    MPI_Comm_free(&comm_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream /*stream*/) override {
    gate_.require_open();
    Batch index = 0;
    while (index < batches_.size() && !batches_[index].requests.empty()) ++index;
    if (index == batches_.size()) batches_.emplace_back();
    Requests& batch = batches_[index];

    const auto lock = gate_.lock();
    for (const Receive& r : receives) {
      in_parts(r.bytes, [&](std::size_t at, int bytes) {
        check(MPI_Irecv(static_cast<std::byte*>(r.data) + at, bytes, MPI_BYTE, r.peer, kTag, comm_,
                        batch.add(r.peer)),
              "MPI_Irecv");
      });
    }
    batch.receives = batch.requests.size();
    for (const Send& s : sends) {
      in_parts(s.bytes, [&](std::size_t at, int bytes) {
        check(MPI_Isend(static_cast<const std::byte*>(s.data) + at, bytes, MPI_BYTE, s.peer, kTag,
                        comm_, batch.add(s.peer)),
              "MPI_Isend");
      });
    }
    return index;
  }

  std::vector<int> wait(Batch index, Stream /*stream*/, Deadline deadline) override {
    Requests& batch = batches_[index];
    std::vector<int> late;
    if (!complete(gate_, batch.requests, deadline)) {
      const auto lock = gate_.lock();
      for (std::size_t i = 0; i < batch.requests.size(); ++i) {
        int done = 0;
        check(MPI_Test(&batch.requests[i], &done, MPI_STATUS_IGNORE), "MPI_Test");
        if (done == 0) late.push_back(batch.peers[i]);
      }
    }
    if (late.empty()) {
      batch.requests.clear();
      batch.peers.clear();
    }
    return late;
  }

  // MPI cannot cancel a send, nor a receive that has begun.
  bool abort() noexcept override {
    aborted_ = true;
    bool quiet = true;
    const auto lock = gate_.lock();
    for (Requests& batch : batches_) {
      for (std::size_t i = 0; i < batch.requests.size(); ++i) {
        if (batch.requests[i] == MPI_REQUEST_NULL) continue;
        quiet = false;
        if (!gate_.is_open()) continue;
        if (i < batch.receives) MPI_Cancel(&batch.requests[i]);
        MPI_Request_free(&batch.requests[i]);
      }
    }
    return quiet;
  }

  void progress() override {
    if (!gate_.is_open()) return;
    const auto lock = gate_.lock();
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, kTag + 1, comm_, &found, MPI_STATUS_IGNORE);
  }

  // The program's own MPI calls do not pass the gate.
  [[nodiscard]] bool works_in_background() const override { return gate_.takes_threads_at_once(); }

 private:
  // A batch is free while it has no requests.
  struct Requests {
    std::vector<MPI_Request> requests;  // The receives come first.
    std::vector<int> peers;
    std::size_t receives = 0;

    MPI_Request* add(int peer) {
      peers.push_back(peer);
      return &requests.emplace_back(MPI_REQUEST_NULL);
    }
  };

  Gate gate_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  bool aborted_ = false;
  std::vector<Requests> batches_;
};

}  // namespace

Communicator from_mpi(MPI_Comm comm, const CommOptions& options) {
  const auto timeout = detail::Settings::resolve(options).timeout;
  return Communicator(std::make_shared<MpiTransport>(comm, timeout), options);
}

}  // namespace mpx
