// The simulator fails what a real device might let through.
#include "sim/language.hpp"
// The rest sees CUDA's language.
#include <nccl.h>

#include <cuda/atomic>
#include <deque>
#include <set>

#include "device/streams.hpp"

namespace mpx::test {
namespace {

void run_kernel(void (*kernel)(std::byte*), Elements& data) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(1);
  config.blockDim = dim3(64);
  check_cuda(cudaLaunchKernelEx(&config, kernel, static_cast<std::byte*>(data.buffer().data)));
  check_cuda(cudaStreamSynchronize(nullptr));
}

TEST(SimulatorDeathTest, KeepsTheHostFromDeviceMemory) {
  Elements data(DType::fp32, 1);
  EXPECT_DEATH(*static_cast<volatile float*>(data.buffer().data) = 1, "");
}

TEST(SimulatorDeathTest, StopsAFaultyKernel) {
  Elements data(DType::uint8, 40);
  run_kernel([](std::byte* p) { __ldcs(reinterpret_cast<uint4*>(p + 16)); }, data);
  EXPECT_DEATH(run_kernel([](std::byte* p) { __ldcs(reinterpret_cast<uint4*>(p + 8)); }, data),
               "misaligned");
  EXPECT_DEATH(run_kernel([](std::byte* p) { __ldcs(reinterpret_cast<uint4*>(p + 32)); }, data),
               "outside");
  EXPECT_DEATH(run_kernel(
                   [](std::byte*) {
                     if (threadIdx.x < 32) __syncthreads();
                   },
                   data),
               "never reach its barrier");
  EXPECT_DEATH(run_kernel(
                   [](std::byte*) {
                     if (threadIdx.x != 5) __shfl_xor_sync(~0U, 0, 1);
                   },
                   data),
               "different things");
}

TEST(Simulator, RunsOnlyWhatAWaitDependsOn) {
  const std::array<SideStream, 2> streams;
  std::array data = {floats({1}), floats({0}), floats({0})};
  streams[0].copy(data[1], data[0]);
  streams[1].copy(data[2], data[1]);
  streams[1].wait();
  EXPECT_EQ(data[2].values()[0], 0);

  const auto copied = detail::gpu::make_event();
  check_cuda(cudaEventRecord(copied.get(), streams[0].get()));
  check_cuda(cudaStreamWaitEvent(streams[1].get(), copied.get(), 0));
  streams[1].copy(data[2], data[1]);
  streams[1].wait();
  EXPECT_EQ(data[2].values()[0], 1);
}

// Devices 0 and 1 each run a block on `shared`, which is the second's: a value, a signal and a
// copy.
class WeakMemoryDeathTest : public testing::Test {
 protected:
  struct Shared {
    alignas(128) std::uint64_t value;
    alignas(128) std::uint64_t signal;
    alignas(128) std::uint64_t copy;
  };
  using Signal = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>;
  using Body = void (*)(Shared*);

  template <cuda::memory_order kOrder>
  static void send(Shared* shared) {
    if (threadIdx.x != 0) return;
    __stcg(&shared->value, 7);
    Signal(shared->signal).store(1, kOrder);
    while (Signal(shared->copy).load(cuda::memory_order_relaxed) == 0) {
    }
  }
  template <cuda::memory_order kOrder>
  static void receive(Shared* shared) {
    if (threadIdx.x != 0) return;
    while (Signal(shared->signal).load(kOrder) == 0) {
    }
    Signal(shared->copy).store(__ldcg(&shared->value) + 1, cuda::memory_order_relaxed);
  }

  // What the receiver has read in some runs.
  static std::set<oracle::Code> outcomes(Body sender, Body receiver) {
    std::set<oracle::Code> read;
    for (int run = 0; run < 20; ++run) {
      cudaSetDevice(1);
      Elements memory(DType::uint8, sizeof(Shared));
      for (const int device : {0, 1}) {
        cudaSetDevice(device);
        cudaDeviceEnablePeerAccess(1 - device, 0);
        const Body body = device == 0 ? sender : receiver;
        int resident = 0;
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident,
                                                      reinterpret_cast<const void*>(body), 32, 0);
        cudaLaunchConfig_t config{};
        config.gridDim = dim3(1);
        config.blockDim = dim3(32);
        check_cuda(cudaLaunchKernelEx(&config, body, static_cast<Shared*>(memory.buffer().data)));
      }
      read.insert(memory[offsetof(Shared, copy)] - 1);
      cudaSetDevice(0);
      check_cuda(cudaDeviceSynchronize());
    }
    return read;
  }
};

TEST_F(WeakMemoryDeathTest, GivesOldBytesWithoutAReleaseOrAnAcquire) {
  using enum cuda::memory_order;
  EXPECT_EQ(outcomes(send<memory_order_release>, receive<memory_order_acquire>),
            std::set<oracle::Code>{7});
  EXPECT_TRUE(outcomes(send<memory_order_relaxed>, receive<memory_order_acquire>).contains(0));
  EXPECT_TRUE(outcomes(send<memory_order_release>, receive<memory_order_relaxed>).contains(0));
}

TEST_F(WeakMemoryDeathTest, StopsANarrowScopeACachedReadAndADeadlock) {
  const Body receiver = receive<cuda::memory_order_acquire>;
  const Body narrow = [](Shared* shared) {
    cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device>(shared->signal)
        .store(1, cuda::memory_order_release);
  };
  EXPECT_DEATH(outcomes(narrow, receiver), "not at system scope");
  EXPECT_DEATH(outcomes([](Shared* shared) { __ldg(&shared->value); }, receiver), "non-coherent");
  EXPECT_DEATH(outcomes(receiver, receiver), "all kernels spin");
}

// Two ranks on one thread.
class SimulatedNcclDeathTest : public testing::Test {
 protected:
  SimulatedNcclDeathTest() {
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (const int rank : {1, 0}) {
      cudaSetDevice(rank);
      ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config);
      data.emplace_front(DType::uint8, 8);
    }
    for (ncclComm_t comm : comms) settle(comm);
  }

  static void settle(ncclComm_t comm) {
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
      ncclCommGetAsyncError(comm, &state);
  }
  ncclResult_t send(int rank, std::size_t bytes) {
    cudaSetDevice(rank);
    return ncclSend(data[rank].buffer().data, bytes, ncclUint8, 1 - rank, comms[rank], nullptr);
  }
  void receive(int rank, std::size_t bytes) {
    cudaSetDevice(rank);
    ncclRecv(data[rank].buffer().data, bytes, ncclUint8, 1 - rank, comms[rank], nullptr);
    settle(comms[rank]);
  }

  std::array<ncclComm_t, 2> comms = {};
  std::deque<Elements> data;
};

TEST_F(SimulatedNcclDeathTest, DemandsPollingAndEqualSizes) {
  ASSERT_EQ(send(0, 8), ncclInProgress);
  EXPECT_DEATH(send(0, 8), "before its last call has finished");
  settle(comms[0]);
  EXPECT_DEATH(receive(1, 4), "differ in size");
  receive(1, 8);
  cudaSetDevice(0);
}

TEST_F(SimulatedNcclDeathTest, NeverFinishesAnExchangeThatIsNotGrouped) {
  for (const int rank : {1, 0}) {
    send(rank, 8);
    settle(comms[rank]);
    receive(rank, 8);
  }
  const auto end = detail::gpu::make_event();
  check_cuda(cudaEventRecord(end.get(), nullptr));
  for (int poll = 0; poll < 5; ++poll) EXPECT_EQ(cudaEventQuery(end.get()), cudaErrorNotReady);
  for (ncclComm_t comm : comms) ncclCommAbort(comm);
  EXPECT_EQ(cudaEventQuery(end.get()), cudaSuccess);
}

}  // namespace
}  // namespace mpx::test
