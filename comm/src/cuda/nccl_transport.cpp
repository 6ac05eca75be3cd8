#include "nccl_transport.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "backoff.hpp"
#include "cuda/nccl.hpp"
#include "mpx/error.hpp"
#include "reduce/cuda/runtime.hpp"
#include "reduce/device_kernels.hpp"

namespace mpx::detail {
namespace {

constexpr int kSpins = 256;
// How long a rank that is finished waits for NCCL to flush what it has sent.
constexpr std::chrono::nanoseconds kFarewell = std::chrono::seconds(10);

// Each batch is one group, on a stream of the transport's own, so that it runs beside the kernels.
//
// The communicator does not block, since only such a one can be aborted safely. So no call made
// under the lock blocks either, and a watchdog can always get it.
class NcclTransport final : public Transport {
 public:
  NcclTransport(const Roster& roster, int device)
      : roster_(roster), device_(device), stream_(gpu::make_stream()), posted_(gpu::make_event()) {}
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  ~NcclTransport() override {
    try {
      const gpu::OnDevice on(device_);
      if (connected_ && comm_ != nullptr) {
        nccl().check(nccl().comm_finalize(comm_), "ncclCommFinalize");
        if (settle(std::min(roster_.timeout, kFarewell)))
          nccl().comm_destroy(std::exchange(comm_, nullptr));
      }
      if (comm_ != nullptr) nccl().comm_abort(comm_);
    } catch (const Error& error) {
      // After CUDA has shut down, NCCL must not be called.
      if (error.code() == ErrorCode::transport) nccl().comm_abort(comm_);
    }
  }

  void connect(const ncclUniqueId& id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    nccl().check(nccl().comm_init_rank_config(&comm_, size(), id, rank(), &config),
                 "ncclCommInitRankConfig");
    if (!settle(roster_.timeout)) {
      std::vector<int> others;
      for (int other = 0; other < size(); ++other) {
        if (other != rank()) others.push_back(other);
      }
      roster_.throw_timeout(others);
    }
    connected_ = true;
  }

  [[nodiscard]] int rank() const override { return roster_.rank; }
  [[nodiscard]] int size() const override { return roster_.size; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    const gpu::OnDevice on(device_);
    gpu::check(cudaEventRecord(posted_.get(), gpu::handle_of(stream)), "cudaEventRecord");
    gpu::check(cudaStreamWaitEvent(stream_.get(), posted_.get(), 0), "cudaStreamWaitEvent");
    start_group(sends, receives);
    // Until then the group is not on the stream.
    if (!settle(roster_.timeout)) {
      std::vector<int> peers;
      for (const Send& send : sends) peers.push_back(send.peer);
      for (const Receive& receive : receives) peers.push_back(receive.peer);
      roster_.throw_timeout(peers);
    }
    auto free =
        std::find_if(batches_.begin(), batches_.end(), [](const Slot& slot) { return !slot.open; });
    if (free == batches_.end()) free = batches_.insert(free, {gpu::make_event()});
    gpu::check(cudaEventRecord(free->done.get(), stream_.get()), "cudaEventRecord");
    free->open = true;
    return free - batches_.begin();
  }

  std::vector<int> wait(Batch batch, Stream stream, Deadline /*deadline*/) override {
    const gpu::OnDevice on(device_);
    gpu::check(cudaStreamWaitEvent(gpu::handle_of(stream), batches_[batch].done.get(), 0),
               "cudaStreamWaitEvent");
    batches_[batch].open = false;
    return {};
  }

  void progress() override { is_settled(); }

  bool abort() noexcept override {
    std::unique_lock lock(mutex_);
    ncclComm* const comm = std::exchange(comm_, nullptr);
    lock.unlock();
    if (comm == nullptr) return true;
    cudaSetDevice(device_);
    nccl().comm_abort(comm);
    return true;
  }

 private:
  struct Slot {
    gpu::OwnedEvent done;
    bool open = false;
  };

  void check_not_aborted() const {
    if (comm_ == nullptr) throw Error(ErrorCode::aborted, "NCCL has been aborted");
  }

  void start_group(std::span<const Send> sends, std::span<const Receive> receives) {
    const std::lock_guard lock(mutex_);
    check_not_aborted();
    nccl().check(nccl().group_start(), "ncclGroupStart");
    try {
      for (const auto& [peer, data, bytes] : sends)
        nccl().check(nccl().send(data, bytes, ncclUint8, peer, comm_, stream_.get()), "ncclSend");
      for (const auto& [peer, data, bytes] : receives)
        nccl().check(nccl().recv(data, bytes, ncclUint8, peer, comm_, stream_.get()), "ncclRecv");
    } catch (const Error&) {
      nccl().group_end();  // A group is the thread's, and would swallow its later calls.
      throw;
    }
    nccl().check(nccl().group_end(), "ncclGroupEnd");
  }

  // Whether no call is in progress. Throws NCCL's asynchronous error.
  bool is_settled() {
    const std::lock_guard lock(mutex_);
    check_not_aborted();
    ncclResult_t state = ncclSuccess;
    nccl().check(nccl().comm_get_async_error(comm_, &state), "ncclCommGetAsyncError");
    nccl().check(state, "NCCL");
    return state == ncclSuccess;
  }

  bool settle(std::chrono::nanoseconds limit) {
    for (Backoff backoff(kSpins); !is_settled();) {
      if (backoff.pause() > limit) return false;
    }
    return true;
  }

  const Roster& roster_;
  int device_;
  gpu::OwnedStream stream_;
  gpu::OwnedEvent posted_;
  std::vector<Slot> batches_;
  bool connected_ = false;

  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;  // Null once it is aborted.
};

}  // namespace

std::vector<char> make_nccl_id() {
  ncclUniqueId id{};
  nccl().check(nccl().get_unique_id(&id), "ncclGetUniqueId");
  return {std::begin(id.internal), std::end(id.internal)};
}

std::shared_ptr<Transport> connect_nccl(const std::vector<char>& id, const Roster& roster,
                                        int device) {
  ncclUniqueId own{};
  std::copy_n(id.begin(), std::min(id.size(), sizeof own.internal), own.internal);
  const gpu::OnDevice on(device);
  auto transport = std::make_shared<NcclTransport>(roster, device);
  transport->connect(own);
  return transport;
}

}  // namespace mpx::detail
