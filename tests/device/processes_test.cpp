// Ranks as processes, over CUDA IPC and over NCCL. They may all share one GPU. This process never
// calls CUDA, which would not survive a fork.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "device/peer_problems.hpp"
#include "device/streams.hpp"
#include "faults/sockets.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/target.hpp"
#include "support/twins.hpp"

namespace mpx::test {
namespace {

using namespace std::chrono_literals;

struct Way {
  const char* name;
  Algorithm algorithm;
  int ranks;
  int ranks_per_host;
};

class Processes : public testing::TestWithParam<Way> {
 protected:
  using Body = std::function<void(const Communicator&)>;

  // Each rank must pass, but for `killed`.
  static void run(std::chrono::seconds timeout, const Body& body, int killed = -1) {
    const TemporaryFolder folder;
    std::vector<pid_t> children;
    {
      Sockets sockets(GetParam().ranks);
      std::fflush(stdout);
      for (int rank = 0; rank < GetParam().ranks; ++rank) {
        if (children.emplace_back(fork()) != 0) continue;
        setenv("MPX_SIM_FOLDER", folder.path().c_str(), 1);
        const int status = run_rank(sockets.transport(rank, "node"), timeout, body);
        std::fflush(stdout);
        _exit(status);
      }
    }
    bool skipped = false;
    for (int rank = 0; rank < GetParam().ranks; ++rank) {
      int status = 0;
      waitpid(children[rank], &status, 0);
      skipped = skipped || (WIFEXITED(status) && WEXITSTATUS(status) == kNoGpu);
      if (!skipped) {
        EXPECT_EQ(status, rank == killed ? SIGKILL : 0) << "rank " << rank;
      }
    }
    if (skipped) GTEST_SKIP() << "there is no GPU";
  }

 private:
  static constexpr int kNoGpu = 77;

  static int run_rank(const std::shared_ptr<Transport>& transport, std::chrono::seconds timeout,
                      const Body& body) {
    alarm(150);
    int gpus = 0;
    try {
      gpus = cuda_device_count();
      // NCCL refuses two ranks on one GPU, unless it takes them for ranks of different hosts.
      if (gpus < transport->size()) {
        setenv("NCCL_HOSTID", ("rank" + std::to_string(transport->rank())).c_str(), 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        setenv("NCCL_IB_DISABLE", "1", 1);
      }
      target().memory = Memory::device;
      body(Communicator(transport, {.timeout = timeout,
                                    .algorithm = GetParam().algorithm,
                                    .device = Device::cuda(transport->rank() % gpus),
                                    .check_arguments = false,
                                    .ranks_per_host = GetParam().ranks_per_host}));
    } catch (const Error& error) {
      if (gpus == 0) return kNoGpu;
      ADD_FAILURE() << error.what();
    }
    return HasFailure() ? 1 : 0;
  }
};
INSTANTIATE_TEST_SUITE_P(Over, Processes,
                         testing::Values(Way{"ipc", Algorithm::peer, 3, 0},
                                         Way{"nccl", Algorithm::direct, 2, 0},
                                         Way{"both", Algorithm::peer, 4, 2}),
                         [](const auto& instance) { return instance.param.name; });

TEST_P(Processes, GetTheContractsBits) {
  run(60s, [](const Communicator& comm) {
    for (const oracle::Problem& problem : peer_problems(comm.size(), 300'000))
      expect_right(comm, problem);
    expect_right(comm, {.ranks = comm.size(),
                        .buffers = {{.count = 5000}},
                        .wire = Wire::fp8,
                        .memory = Memory::device});
  });
}

TEST_P(Processes, ReplayAGraph) {
  run(60s, [](const Communicator& comm) {
    const SideStream stream;
    Elements data = repeated(100'000, 1);
    const Graph graph(stream, [&] { comm.allreduce(data.buffer(), {.stream = stream}); });
    for (int replay = 0; replay < 2; ++replay) graph.launch(stream);
    stream.wait();
    EXPECT_THAT(data.values(), testing::Each(comm.size() * comm.size()));
  });
}

TEST_P(Processes, ReplayAGraphOfAStep) {
  run(60s, [](const Communicator& comm) {
    const SideStream stream;
    Twins twins(comm, comm, {.max_grad_norm = 1});
    Trainee& own = twins.queued;
    std::optional<QueuedStep> latest;
    const Graph graph(stream, [&] {
      latest = own.adam.queue_step(own.scaler, {stream, address_of(twins.lr_factor)});
    });
    for (int step = 0; step < Twins::kSteps; ++step) {
      twins.step(step, [&] {
        graph.launch(stream);
        return latest->get();
      });
    }
    twins.expect_alike();
  });
}

TEST_P(Processes, WaitForARankThatIsLate) {
  run(60s, [](const Communicator& comm) {
    if (comm.rank() == 1) std::this_thread::sleep_for(1s);
    expect_usable(comm);
  });
}

// No rank's stream stays blocked, and none writes its output.
void expect_failure_on_the_device(const Communicator& comm) {
  Elements data = repeated(100'000, 1);
  try {
    comm.allreduce(data.buffer()).wait();
    ADD_FAILURE() << "the call succeeded";
  } catch (const Error& error) {
    EXPECT_THAT(error.code(), testing::AnyOf(ErrorCode::timeout, ErrorCode::transport))
        << error.what();
  }
  EXPECT_THAT(data.values(), testing::Each(1));
}

TEST_P(Processes, GiveUpOnARankThatIsTooLate) {
  run(8s, [](const Communicator& comm) {
    comm.rank() == 1 ? std::this_thread::sleep_for(10s) : expect_failure_on_the_device(comm);
  });
}

TEST_P(Processes, OutliveARankThatIsKilled) {
  const auto body = [](const Communicator& comm) {
    expect_usable(comm);
    float token = 0;
    comm.allreduce({&token, 1});  // All have finished.
    if (comm.rank() == 1) raise(SIGKILL);
    expect_failure_on_the_device(comm);
  };
  run(8s, body, /*killed=*/1);
}

}  // namespace
}  // namespace mpx::test
