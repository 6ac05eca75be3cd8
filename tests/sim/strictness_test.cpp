// The simulator fails what a real device might let through.
#include "sim/language.hpp"
// The rest sees CUDA's language.
#include <nccl.h>

#include <deque>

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
