#include "transport/nccl.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "mpx/error.hpp"
#include "reduce/cuda/runtime.hpp"
#include "shm/backoff.hpp"
#include "transport/cuda/nccl_library.hpp"

namespace mpx::detail {
namespace {

constexpr int kSpins = 256;
// How long a rank waits for NCCL to flush what it has sent, and to free its resources.
constexpr std::chrono::nanoseconds kShutdownLimit = std::chrono::seconds(5);

// Throws NCCL's asynchronous error.
bool has_no_call_in_progress(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  nccl().check(nccl().comm_get_async_error(comm, &state), "ncclCommGetAsyncError");
  nccl().check(state, "NCCL");
  return state == ncclSuccess;
}

bool finalize(ncclComm_t comm) {
  try {
    nccl().check(nccl().comm_finalize(comm), "ncclCommFinalize");
    while (!has_no_call_in_progress(comm))
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return true;
  } catch (const Error&) {
    return false;
  }
}

// Finalizing, destroying and aborting all block while a graph refers to the communicator, and may
// block until the host's other ranks end theirs. So they run on a thread that can be detached.
class Ending {
 public:
  Ending(ncclComm_t comm, int device, bool gracefully) {
    std::packaged_task<void()> task([=] {
      // Choosing a device could wait for a caller that is stuck in CUDA, which the abort must free.
      int count = 0;
      if ((gracefully ? cudaSetDevice(device) : cudaGetDeviceCount(&count)) ==
          cudaErrorCudartUnloading)
        return;
      gracefully&& finalize(comm) ? nccl().comm_destroy(comm) : nccl().comm_abort(comm);
    });
    done_ = task.get_future();
    thread_ = std::thread(std::move(task));
  }

  void wait(std::chrono::nanoseconds limit) {
    done_.wait_for(limit) == std::future_status::ready ? thread_.join() : thread_.detach();
  }

 private:
  std::future<void> done_;
  std::thread thread_;
};

// Each batch is one group, on a stream of the transport's own, so that it runs beside the kernels.
//
// The communicator does not block, since only such a one can be aborted safely. So no call made
// under the lock blocks either, and a watchdog can always get it.
class NcclTransport final : public Transport {
 public:
  NcclTransport(const Group& group, int device) : group_(group), device_(device) {}
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  ~NcclTransport() override {
    end(/*gracefully=*/connected_);
    if (ending_) ending_->wait(std::min(group_.timeout, kShutdownLimit));
  }

  void connect(const ncclUniqueId& id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const char* const blocking = std::getenv("NCCL_COMM_BLOCKING");
    if (rank() == 0 && blocking != nullptr && std::strtol(blocking, nullptr, 0) == 1) {
      std::fputs(
          "mpx: NCCL_COMM_BLOCKING=1 makes NCCL's calls block, so a dead rank can hang this one "
          "beyond MPX_TIMEOUT; unset it\n",
          stderr);
    }
    nccl().check(nccl().comm_init_rank_config(&comm_, size(), id, rank(), &config),
                 "ncclCommInitRankConfig");
    if (!settle(group_.timeout)) {
      std::vector<int> others;
      for (int other = 0; other < size(); ++other) {
        if (other != rank()) others.push_back(other);
      }
      group_.throw_timeout(others);
    }
    connected_ = true;
  }

  [[nodiscard]] int rank() const override { return group_.rank; }
  [[nodiscard]] int size() const override { return group_.size; }

  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    const gpu::OnDevice on(device_);
    CUstream_st* const own = (gpu::capture_id(stream) != 0 ? captured_stream_ : stream_).get();
    gpu::check(cudaEventRecord(posted_.get(), gpu::handle_of(stream)), "cudaEventRecord");
    gpu::check(cudaStreamWaitEvent(own, posted_.get(), 0), "cudaStreamWaitEvent");
    start_group(sends, receives, own);
    // Until then the group is not on the stream.
    if (!settle(group_.timeout)) {
      std::vector<int> peers;
      for (const Send& send : sends) peers.push_back(send.peer);
      for (const Receive& receive : receives) peers.push_back(receive.peer);
      group_.throw_timeout(peers);
    }
    auto free =
        std::find_if(batches_.begin(), batches_.end(), [](const Slot& slot) { return !slot.open; });
    if (free == batches_.end()) free = batches_.insert(free, {gpu::make_event()});
    gpu::check(cudaEventRecord(free->done.get(), own), "cudaEventRecord");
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
    end(/*gracefully=*/false);
    return true;
  }

 private:
  struct Slot {
    gpu::OwnedEvent done;
    bool open = false;
  };

  void end(bool gracefully) noexcept {
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    ncclComm* const comm = std::exchange(comm_, nullptr);
    try {
      ending_.emplace(comm, device_, gracefully);
    } catch (const std::exception&) {
      nccl().comm_abort(comm);  // There is no thread to be had.
    }
  }

  void check_not_aborted() const {
    if (comm_ == nullptr) throw Error(ErrorCode::aborted, "NCCL has been aborted");
  }

  void start_group(std::span<const Send> sends, std::span<const Receive> receives,
                   cudaStream_t own) {
    const std::lock_guard lock(mutex_);
    check_not_aborted();
    nccl().check(nccl().group_start(), "ncclGroupStart");
    try {
      for (const auto& [peer, data, bytes] : sends)
        nccl().check(nccl().send(data, bytes, ncclUint8, peer, comm_, own), "ncclSend");
      for (const auto& [peer, data, bytes] : receives)
        nccl().check(nccl().recv(data, bytes, ncclUint8, peer, comm_, own), "ncclRecv");
    } catch (const Error&) {
      nccl().group_end();  // A group is the thread's, and would swallow its later calls.
      throw;
    }
    nccl().check(nccl().group_end(), "ncclGroupEnd");
  }

  bool is_settled() {
    const std::lock_guard lock(mutex_);
    check_not_aborted();
    return has_no_call_in_progress(comm_);
  }

  bool settle(std::chrono::nanoseconds limit) {
    for (Backoff backoff(kSpins); !is_settled();) {
      if (backoff.pause() > limit) return false;
    }
    return true;
  }

  const Group& group_;
  int device_;
  gpu::OwnedStream stream_ = gpu::make_stream();
  // A stream stays in a capture until that ends, and other calls may come meanwhile.
  gpu::OwnedStream captured_stream_ = gpu::make_stream();
  gpu::OwnedEvent posted_ = gpu::make_event();
  std::vector<Slot> batches_;
  bool connected_ = false;

  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;  // Null once it is ending.
  std::optional<Ending> ending_;
};

}  // namespace

std::vector<char> make_nccl_id() {
  ncclUniqueId id{};
  nccl().check(nccl().get_unique_id(&id), "ncclGetUniqueId");
  return {std::begin(id.internal), std::end(id.internal)};
}

std::shared_ptr<Transport> connect_nccl(const std::vector<char>& id, const Group& group,
                                        int device) {
  ncclUniqueId own{};
  std::copy_n(id.begin(), std::min(id.size(), sizeof own.internal), own.internal);
  const gpu::OnDevice on(device);
  auto transport = std::make_shared<NcclTransport>(group, device);
  transport->connect(own);
  return transport;
}

}  // namespace mpx::detail
