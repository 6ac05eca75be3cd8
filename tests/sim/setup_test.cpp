// Which device a rank takes, and what it hears when it can have none.
#include <nccl.h>

#include <latch>
#include <thread>

#include "device/streams.hpp"
#include "oracle/device_memory.hpp"
#include "oracle/thread_network.hpp"
#include "sim/control.hpp"
#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

class DeviceSetUp : public testing::Test {
 protected:
  ~DeviceSetUp() override {
    sim::set_hardware({});
    set_device_oom_handler(nullptr);
    for (const char* name : {"LOCAL_RANK", "SLURM_LOCALID", "NCCL_COMM_BLOCKING"}) unsetenv(name);
  }

  // Ranks on these hosts, with no device of their own beforehand.
  static void on_hosts(const std::vector<std::string>& hosts,
                       const std::function<void(int, const std::shared_ptr<Transport>&)>& body) {
    oracle::ThreadNetwork network(static_cast<int>(hosts.size()));
    on_host([&] {
      World{static_cast<int>(hosts.size())}.run_unconnected(
          [&](int rank, const detail::Parts& /*parts*/) {
            body(rank, network.transport(rank, hosts[rank]));
          });
    });
  }

  static void expect_refusal(ErrorCode code, const std::string& message,
                             const std::function<void(int, CommOptions&)>& prepare = {}) {
    on_hosts({"a", "a", "a"}, [&](int rank, const std::shared_ptr<Transport>& transport) {
      CommOptions options{.timeout = std::chrono::seconds(60), .device = Device::cuda()};
      if (prepare) prepare(rank, options);
      EXPECT_THAT(error_of(code, [&] { Communicator(transport, options); }), HasSubstr(message));
    });
  }
};

TEST_F(DeviceSetUp, ARankTakesTheDeviceOfItsIndexOnItsHost) {
  on_hosts({"a", "b", "a", "b", "a"}, [](int rank, const std::shared_ptr<Transport>& transport) {
    // The simulator has one host, so those of `b` choose for themselves.
    const Communicator comm(transport,
                            {.device = rank % 2 == 0 ? Device::cuda() : Device::cuda(10 + rank)});
    const int expected = rank % 2 == 0 ? rank / 2 : 10 + rank;
    EXPECT_EQ(comm.device(), Device::cuda(expected));
    int current = -1;
    cudaGetDevice(&current);
    EXPECT_EQ(current, expected);
  });
}

TEST_F(DeviceSetUp, ASubgroupKeepsItsRanksGpus) {
  const auto expect_choice = [](const std::vector<int>& current, const std::vector<int>& chosen) {
    on_hosts(std::vector<std::string>(chosen.size(), "a"),
             [&](int rank, const std::shared_ptr<Transport>& transport) {
               if (!current.empty()) cudaSetDevice(current[rank]);
               EXPECT_EQ(Communicator(transport, {.device = Device::cuda()}).device().index,
                         chosen[rank]);
             });
  };
  expect_choice({5, 3}, {5, 3});
  expect_choice({2, 2}, {0, 1});
  setenv("LOCAL_RANK", "6", 1);
  expect_choice({}, {6});
  expect_choice({4}, {4});
  expect_choice({}, {0, 1});
  setenv("LOCAL_RANK", "256", 1);
  expect_choice({}, {0});
  setenv("LOCAL_RANK", "", 1);
  setenv("SLURM_LOCALID", " 3\r", 1);
  expect_choice({}, {3});
}

TEST_F(DeviceSetUp, AnAllocatorsCacheIsReleasedWhenMemoryRunsOut) {
  static int releases;
  releases = 0;
  set_device_oom_handler([] { ++releases; });
  World{1}.run([](const Communicator& comm) {
    Net net({500});
    sim::fail_call("cudaMalloc", cudaErrorMemoryAllocation);
    EXPECT_TRUE(ShardedAdamW(comm, net.parameters()).step().applied());
  });
  EXPECT_EQ(releases, 1);
}

TEST_F(DeviceSetUp, BlockingNcclIsWarnedOf) {
  for (const std::string value : {"0", "1"}) {
    setenv("NCCL_COMM_BLOCKING", value.c_str(), 1);
    testing::internal::CaptureStderr();
    World{2, kDirect}.run(expect_usable);
    EXPECT_EQ(testing::internal::GetCapturedStderr().starts_with("mpx: NCCL_COMM_BLOCKING=1"),
              value == "1");
  }
}

TEST_F(DeviceSetUp, CallsWorkUnderAnotherCurrentDeviceAndLeaveIt) {
  World{2}.run([](const Communicator& comm) {
    Net net({500});
    net.set_gradient(0, Values(500, 1));
    cudaSetDevice(20 + comm.rank());
    Elements elsewhere(DType::fp32, 1);
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { comm.allreduce(elsewhere.buffer()); }),
                HasSubstr("rank 1: input is on cuda:21, but the call runs on cuda:1"));
    EXPECT_THAT(
        error_of(ErrorCode::invalid_argument,
                 [&] {
                   ShardedAdamW(comm, {{"w", elsewhere.buffer()}});
                 }),
        HasSubstr(
            "rank 1: the parameters are on cuda:21, but the communicator's device is cuda:1"));
    ShardedAdamW adam(comm, net.parameters(), {.lr = 0.5, .state = StateFormat::fp32});
    adam.step();
    int current = -1;
    cudaGetDevice(&current);
    EXPECT_EQ(current, 20 + comm.rank());
    cudaSetDevice(comm.rank());
    EXPECT_THAT(net.weights_of(0), testing::Each(testing::FloatNear(-0.5, 1e-6F)));
  });
}

TEST_F(DeviceSetUp, NoThreadMakesAContextOnAnotherDevice) {
  cudaSetDevice(0);
  const long before = sim::counts().calls;
  on_hosts({"a", "a"}, [](int rank, const std::shared_ptr<Transport>& transport) {
    std::optional<Communicator> comm(std::in_place, transport,
                                     CommOptions{.device = Device::cuda(1 + rank)});
    const auto memory = oracle::allocate_on_device(sizeof(float));
    const Buffer data{memory.get(), 1, DType::fp32, Memory::device};
    const auto on_a_new_thread = [](const std::function<void()>& work) {
      std::thread(work).join();
    };
    Result result;
    on_a_new_thread([&] { result = comm->allreduce(data); });
    on_a_new_thread([&] { (void)result.ready(); });
    on_a_new_thread([&] { result.wait(); });
    on_a_new_thread([&] { convert(data.times(2), data); });
    on_a_new_thread([&] { comm.reset(); });
  });
  EXPECT_EQ(sim::counts().calls, before);
}

TEST_F(DeviceSetUp, AStreamOfAnotherDeviceIsAnErrorOnAllRanks) {
  World{2}.run([](const Communicator& comm) {
    Elements data(DType::fp32, 1);
    cudaSetDevice(0);
    const SideStream stream;
    cudaSetDevice(comm.rank());
    for (const auto& call : std::vector<std::function<void()>>{
             [&] { comm.allreduce(data.buffer(), {.stream = stream}); },
             [&] { comm.barrier({stream}); },
             [&] { grad_norm(comm, std::array{data.buffer()}, {.stream = stream}); }}) {
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, call),
                  HasSubstr("rank 1: the stream is not one of cuda:1"));
    }
    expect_usable(comm);
  });
}

TEST_F(DeviceSetUp, DestructionWaitsNeitherForPeersNorForGraphs) {
  for (const bool failed : {false, true}) {
    std::latch gone(1);
    const World world{2, kShm, {}, /*timeout=*/1};
    world.run_unconnected([&](int rank, const detail::Parts& parts) {
      const SideStream stream;
      Elements data(DType::fp32, 1);
      std::optional comm = detail::assemble(parts, world.options());
      const Graph graph(stream, [&] { comm->allreduce(data.buffer(), {.stream = stream}); });
      if (rank == 1) return gone.wait();
      if (failed) error_of(ErrorCode::timeout, [&] { comm->barrier(); });
      comm.reset();
      gone.count_down();
    });
  }
}

TEST_F(DeviceSetUp, AMachineThatCannotServeNamesTheCause) {
  sim::set_hardware({.driver_version = 0});
  expect_refusal(ErrorCode::device, "ranks 0-2: no GPU can be used: there is no NVIDIA driver");
  sim::set_hardware({.driver_version = 11080});
  expect_refusal(ErrorCode::device, "the NVIDIA driver supports CUDA 11.8, but mpx was built with");
  sim::set_hardware({.devices = 0});
  expect_refusal(ErrorCode::device, "CUDA_VISIBLE_DEVICES");
  sim::set_hardware({.has_kernel_images = false});
  expect_refusal(ErrorCode::device, "no kernels for this GPU");
  sim::set_hardware({.nccl_version = 22605, .peer_access = sim::PeerAccess::refused});
  expect_refusal(ErrorCode::device, "NCCL is version 2.26.5, but mpx needs 2.27.0 or later");
  sim::set_hardware({.devices = 2});
  expect_refusal(ErrorCode::invalid_argument, "rank 2: a has 3 ranks, but 2 GPUs");
  // Each takes the only one that it sees, and NCCL finds that it is the same.
  sim::set_hardware({.devices = 1});
  expect_refusal(ErrorCode::transport, "two ranks are on one GPU");
}

TEST_F(DeviceSetUp, OneRanksFaultIsAnErrorOnAll) {
  expect_refusal(ErrorCode::mismatch, "device differs: ranks 0, 2 have cuda, rank 1 has cpu",
                 [](int rank, CommOptions& options) {
                   options.device = rank == 1 ? Device::cpu() : Device::cuda();
                 });
  expect_refusal(ErrorCode::mismatch, "check_arguments (MPX_CHECK_ARGUMENTS) differs",
                 [](int rank, CommOptions& options) { options.check_arguments = rank == 1; });
  expect_refusal(
      ErrorCode::invalid_argument, "rank 1: there is no device cuda:256",
      [](int rank, CommOptions& options) { options.device.index = rank == 1 ? 256 : rank; });
  const auto failing = [](int culprit, const char* function, int code) {
    return [=](int rank, CommOptions& /*options*/) {
      cudaSetDevice(rank);
      if (rank == culprit) sim::fail_call(function, code);
    };
  };
  expect_refusal(ErrorCode::system, "rank 2: cannot allocate",
                 failing(2, "cudaMalloc", cudaErrorMemoryAllocation));
  sim::set_hardware({.peer_access = sim::PeerAccess::refused});
  expect_refusal(ErrorCode::transport, "rank 0: ncclGetUniqueId",
                 failing(0, "ncclGetUniqueId", ncclSystemError));
}

TEST_F(DeviceSetUp, ConnectingHasADeadline) {
  on_hosts({"a", "a"}, [](int rank, const std::shared_ptr<Transport>& transport) {
    cudaSetDevice(rank);
    if (rank == 1) sim::fail_call("ncclCommInitRankConfig", ncclSystemError);
    const CommOptions options{.timeout = std::chrono::seconds(1),
                              .algorithm = Algorithm::direct,
                              .device = Device::cuda()};
    EXPECT_THAT(error_of(rank == 0 ? ErrorCode::timeout : ErrorCode::transport,
                         [&] { Communicator(transport, options); }),
                HasSubstr(rank == 0 ? "waiting for rank 1 on a" : "ncclCommInitRankConfig"));
  });
}

// As the suites run on a machine with one real GPU.
TEST_F(DeviceSetUp, TheTestsOwnTransportServesRanksThatShareAGpu) {
  sim::set_hardware({.devices = 1});
  for (const Mode& mode : all_modes()) World{5, mode, tiny_chunks()}.run(expect_usable);
}

}  // namespace
}  // namespace mpx::test
