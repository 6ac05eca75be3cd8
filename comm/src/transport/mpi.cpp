#include <array>
#include <atomic>
#include <memory_resource>
#include <mutex>
#include <string>
#include <thread>

#include "comm/withdrawal.hpp"
#include "engine/settings.hpp"
#include "mpx/error.hpp"
#include "mpx/mpi.hpp"
#include "reduce/arguments.hpp"
#include "reduce/runtime/errors.hpp"
#include "reduce/runtime/waiting.hpp"
#include "shm/backoff.hpp"
#include "topology/group.hpp"
#include "transport/tcp/bootstrap.hpp"

namespace mpx {
namespace {

using detail::Backoff;

constexpr int kTag = 0;
constexpr int kSpins = 32;  // A poll of MPI is itself a short pause.

std::string text_of(int error) {
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(error, text.data(), &length);
  return text.substr(0, length);
}

void check(int result, const char* function) {
  if (result != MPI_SUCCESS) throw Error(ErrorCode::transport, function + (": " + text_of(result)));
}

template <class Use>
void in_parts(std::size_t bytes, std::size_t longest, const Use& use) {
  for (std::size_t at = 0; at < bytes; at += longest)
    use(at, static_cast<int>(std::min(longest, bytes - at)));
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
    if (started == 0) detail::reject("from_mpi: MPI is not running; call MPI_Init first");
    if (finalized()) detail::reject("from_mpi: MPI has been finalized");
    MPI_Query_thread(&level_);
    int main_thread = 0;
    MPI_Is_thread_main(&main_thread);
    if (level_ < MPI_THREAD_SERIALIZED && main_thread == 0) {
      detail::reject(std::string("from_mpi: ") + std::string(kWrongThread));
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

// Calls test() until it returns true. Returns false if the deadline passes first.
template <class Test>
bool poll(const Gate& gate, Transport::Deadline deadline, const Test& test) {
  for (Backoff backoff(kSpins);;) {
    {
      const auto lock = gate.lock();
      if (test()) return true;
    }
    if (backoff.pause().count() != 0 && Backoff::Clock::now() >= deadline) return false;
  }
}

// For set-up, which has no Link yet to look for interrupts.
bool complete(const Gate& gate, MPI_Request& request, std::chrono::nanoseconds limit) {
  const auto test = [&] {
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "from_mpi: MPI_Test");
    return done != 0;
  };
  const Transport::Deadline deadline = Backoff::Clock::now() + limit;
  while (!poll(gate, std::min(deadline, Backoff::Clock::now() + detail::kLookEvery), test)) {
    if (Backoff::Clock::now() >= deadline) return false;
    if (interrupt_requested()) throw detail::interrupted();
  }
  return true;
}

// MPI does not say which rank a duplication waits for. So each rank that gave up tells the next,
// and the one that hears nothing has found a late rank. Only these empty messages ever go over the
// program's own communicator, whose collectives are stuck by then anyway.
[[noreturn]] void throw_setup_timeout(const Gate& gate, MPI_Comm comm, const detail::Group& group) {
  constexpr int kRollTag = 32767;  // The largest that every MPI has.
  const int previous = (group.rank + group.size - 1) % group.size;
  MPI_Request heard = MPI_REQUEST_NULL;
  {
    const auto lock = gate.lock();
    MPI_Request told = MPI_REQUEST_NULL;
    MPI_Isend(nullptr, 0, MPI_BYTE, (group.rank + 1) % group.size, kRollTag, comm, &told);
    MPI_Request_free(&told);
    MPI_Irecv(nullptr, 0, MPI_BYTE, previous, kRollTag, comm, &heard);
  }
  std::vector<int> late = {previous};
  if (complete(gate, heard, detail::grace_of(group.timeout))) {
    late.clear();
    for (int rank = 0; rank < group.size; ++rank) {
      if (rank != group.rank && (rank != previous || group.size == 2)) late.push_back(rank);
    }
  } else {
    const auto lock = gate.lock();
    MPI_Cancel(&heard);
    MPI_Request_free(&heard);
  }
  try {
    group.throw_timeout(late);
  } catch (const Error& error) {
    throw Error(error.code(), std::string("from_mpi: ") + error.what());
  }
}

// Collective. It does not allocate, since the duplicate is needed to tell the peers that memory has
// run out.
MPI_Comm duplicate(const Gate& gate, MPI_Comm comm, std::chrono::nanoseconds timeout) {
  if (comm == MPI_COMM_NULL) detail::reject("from_mpi: the communicator is MPI_COMM_NULL");
  // A duplication cannot be cancelled, so MPI may write the handle after a failure. These are used
  // in turns.
  static std::array<MPI_Comm, 256> handles;
  static std::atomic<std::size_t> turn;
  MPI_Comm& handle = handles[turn++ % handles.size()];
  detail::Group group{.timeout = timeout, .hosts = {}};
  MPI_Request request = MPI_REQUEST_NULL;
  {
    const auto lock = gate.lock();
    int inter = 0;
    check(MPI_Comm_test_inter(comm, &inter), "MPI_Comm_test_inter");
    if (inter != 0) detail::reject("from_mpi: intercommunicators are not supported");
    MPI_Comm_rank(comm, &group.rank);
    MPI_Comm_size(comm, &group.size);
    check(MPI_Comm_idup(comm, &handle, &request), "MPI_Comm_idup");
  }
  if (!complete(gate, request, timeout)) throw_setup_timeout(gate, comm, group);
  return handle;
}

// Its batches must be waited for in the order in which they were posted, as a Link does.
class MpiTransport final : public Transport {
 public:
  // It takes over `comm`, and allocates nothing.
  MpiTransport(const Gate& gate, MPI_Comm comm, std::size_t longest)
      : gate_(gate), comm_(comm), longest_(longest) {
    requests_.reserve(kUsualRequests);
    statuses_.reserve(kUsualRequests);
    transfers_.reserve(kUsualRequests);
    const auto lock = gate_.lock();
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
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
    const Batch first = closed_ + requests_.size();
    const auto add = [&](int peer, bool is_receive) {
      transfers_.push_back({first, peer, is_receive});
      return &requests_.emplace_back(MPI_REQUEST_NULL);
    };
    const auto lock = gate_.lock();
    for (const Receive& r : receives) {
      in_parts(r.bytes, longest_, [&](std::size_t at, int bytes) {
        check(MPI_Irecv(static_cast<std::byte*>(r.data) + at, bytes, MPI_BYTE, r.peer, kTag, comm_,
                        add(r.peer, true)),
              "MPI_Irecv");
      });
    }
    for (const Send& s : sends) {
      in_parts(s.bytes, longest_, [&](std::size_t at, int bytes) {
        check(MPI_Isend(static_cast<const std::byte*>(s.data) + at, bytes, MPI_BYTE, s.peer, kTag,
                        comm_, add(s.peer, false)),
              "MPI_Isend");
      });
    }
    return first;
  }

  std::vector<int> wait(Batch batch, Stream /*stream*/, Deadline deadline) override {
    int count = 0;
    while (count < std::ssize(transfers_) && transfers_[count].batch == batch) ++count;
    statuses_.resize(count);
    std::vector<int> late;
    if (!poll(gate_, deadline, [&] { return test_first(count); })) {
      const auto lock = gate_.lock();
      for (int i = 0; i < count; ++i) {
        int done = 0;
        check_transfer(MPI_Test(&requests_[i], &done, MPI_STATUS_IGNORE), transfers_[i]);
        if (done == 0) late.push_back(transfers_[i].peer);
      }
    }
    if (late.empty()) {
      requests_.erase(requests_.begin(), requests_.begin() + count);
      transfers_.erase(transfers_.begin(), transfers_.begin() + count);
      closed_ += count;
    }
    return late;
  }

  // MPI cannot cancel a send, nor a receive that has begun.
  bool abort() noexcept override {
    aborted_ = true;
    bool quiet = true;
    const auto lock = gate_.lock();
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] == MPI_REQUEST_NULL) continue;
      quiet = false;
      if (!gate_.is_open()) continue;
      if (transfers_[i].is_receive) MPI_Cancel(&requests_[i]);
      MPI_Request_free(&requests_[i]);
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

  [[nodiscard]] bool resumes_waits() const override { return true; }
  [[nodiscard]] std::size_t max_unsized_bytes() const override { return longest_; }

 private:
  struct Transfer {
    Batch batch;
    int peer;
    bool is_receive;
  };
  // More than a Link's scratch gives rise to, so that no call allocates half way.
  static constexpr std::size_t kUsualRequests = 1024;

  static void check_transfer(int result, const Transfer& transfer) {
    if (result == MPI_SUCCESS) return;
    throw Error(ErrorCode::transport,
                (transfer.is_receive ? "receiving from rank " : "sending to rank ") +
                    std::to_string(transfer.peer) + ": " + text_of(result));
  }

  bool test_first(int count) {
    int done = 0;
    const int result = MPI_Testall(count, requests_.data(), &done, statuses_.data());
    int kind = MPI_SUCCESS;
    if (result != MPI_SUCCESS) MPI_Error_class(result, &kind);
    for (int i = 0; kind == MPI_ERR_IN_STATUS && i < count; ++i) {
      if (statuses_[i].MPI_ERROR != MPI_ERR_PENDING)
        check_transfer(statuses_[i].MPI_ERROR, transfers_[i]);
    }
    check(result, "MPI_Testall");
    return done != 0;
  }

  Gate gate_;
  MPI_Comm comm_;
  std::size_t longest_;  // Of a message to MPI.
  int rank_ = 0;
  int size_ = 0;
  bool aborted_ = false;
  Batch closed_ = 0;  // How many requests. A batch is named for its first.
  std::array<std::byte,
             kUsualRequests*(sizeof(MPI_Request) + sizeof(MPI_Status) + sizeof(Transfer)) + 64>
      room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<MPI_Request> requests_{&memory_};  // Those that are open, oldest first.
  std::pmr::vector<MPI_Status> statuses_{&memory_};
  std::pmr::vector<Transfer> transfers_{&memory_};
};

}  // namespace

Communicator from_mpi(MPI_Comm comm, const CommOptions& options) try {
  const Gate gate;
  const detail::Settings settings = detail::Settings::resolve(options);
  MPI_Comm own = duplicate(gate, comm, settings.timeout);
  std::shared_ptr<Transport> transport;
  try {
    transport = std::make_shared<MpiTransport>(gate, own, settings.tuning.mpi_message_bytes);
  } catch (const std::bad_alloc&) {
    MpiTransport on_stack(gate, own, settings.tuning.mpi_message_bytes);
    detail::withdraw_from_setup(on_stack, options);
  }
  if (!settings.over_tcp || settings.fault) return Communicator(std::move(transport), options);
  CommOptions on_host = options;
  on_host.device = Device::cpu();
  const Communicator first(std::move(transport), on_host);
  if (first.rank() == 0)
    settings.write_log("MPI only passes the addresses; what follows is over TCP");
  return detail::connect_over_tcp(first, options);
} catch (const std::bad_alloc&) {
  throw detail::out_of_memory();
}

}  // namespace mpx
