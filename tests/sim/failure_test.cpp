// The failure rules, for faults on the device.
#include <nccl.h>

#include <barrier>
#include <thread>

#include "device/streams.hpp"
#include "sim/control.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/variable.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

// The text of any Error.
std::string failure_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

// With a mode, and a count that takes one message or many.
class DeviceFailure : public testing::TestWithParam<std::tuple<Mode, std::size_t>> {
 protected:
  ~DeviceFailure() override {
    for (int device = 2; device >= 0; --device) {
      cudaSetDevice(device);
      sim::break_network(0);
    }
  }

  static World world(int ranks, double timeout = 1) {
    return {ranks, std::get<0>(GetParam()), tiny_chunks(), timeout};
  }
  std::size_t count = std::get<1>(GetParam());
};
using NcclFailure = DeviceFailure;

std::string name_of(const testing::TestParamInfo<DeviceFailure::ParamType>& instance) {
  return std::get<0>(instance.param).name + ("_" + std::to_string(std::get<1>(instance.param)));
}
INSTANTIATE_TEST_SUITE_P(By, DeviceFailure,
                         testing::Combine(testing::Values(kPeer, kDoubling, kDirect, kSeveralHosts),
                                          testing::Values(300, 5000)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(By, NcclFailure,
                         testing::Combine(testing::Values(kDoubling, kDirect, kSeveralHosts),
                                          testing::Values(300, 5000)),
                         name_of);

TEST_P(DeviceFailure, ALateDeviceIsReportedWhileTheWaitLastsAndNamedInTheDumps) {
  const TemporaryFolder folder;
  const Variable directory("MPX_HISTORY_DIR", folder.path().c_str());
  const Variable after("MPX_WARN_AFTER", "200ms");
  std::atomic<bool> reported = false;
  set_long_wait_handler([&](const LongWait& wait) {
    if (wait.rank != 0 || !wait.message.ends_with("on the device") || wait.call == "set-up") return;
    EXPECT_EQ(wait.call, "allreduce #1");
    EXPECT_EQ(wait.late, std::vector{1});
    reported = true;
    reported.notify_all();
  });
  world(2, 60).run([&](const Communicator& comm) {
    const SideStream stream;
    Elements data = repeated(count, 1);
    auto gate = comm.rank() == 1 ? sim::hold(stream.get()) : nullptr;
    const Result result = comm.allreduce(data.buffer(), {.stream = stream});
    if (comm.rank() == 1) {
      reported.wait(false);
      EXPECT_THAT(merge_history({folder.path()}).text,
                  testing::ContainsRegex("rank 1 on node. fell behind at call #1, allreduce"));
      gate.reset();
    }
    result.wait();
    EXPECT_THAT(data.values(), Each(2));
  });
  set_long_wait_handler({});
}

TEST_P(DeviceFailure, ALateDeviceIsNamedAndGetsNoOldBytesForASum) {
  std::barrier meet(2);
  world(2).run([&](const Communicator& comm) {
    const SideStream stream;
    Elements input = repeated(count, 1);
    Elements output(DType::fp32, count);
    comm.allreduce(input.buffer(), output.buffer()).wait();
    input.assign(Values(count, 5));
    Status status;
    auto gate = comm.rank() == 1 ? sim::hold(stream.get()) : nullptr;
    const Result result =
        comm.allreduce(input.buffer(), output.buffer(), {.stream = stream, .status = &status});
    const Result later = comm.broadcast(input.buffer(), output.buffer(), 0, {.stream = stream});
    if (comm.rank() == 0) {
      stream.wait();  // Blocked inside CUDA.
      EXPECT_THAT(output.values(), Each(2)) << "the queued kernels wrote nothing";
      EXPECT_THAT(error_of(ErrorCode::timeout, [&] { comm.barrier(); }),
                  AllOf(HasSubstr("on the device, in allreduce #2"),
                        HasSubstr("waiting for rank 1 on node" +
                                  std::to_string(world(2).mode.host_of(1)))));
    }
    meet.arrive_and_wait();
    gate.reset();
    const ErrorCode code = comm.rank() == 0 ? ErrorCode::timeout : ErrorCode::transport;
    error_of(code, [&] { result.wait(); });
    error_of(code, [&] { (void)later.found_inf(); });
    error_of(code, [&] { (void)status.found_inf(); });
    error_of(ErrorCode::aborted, [&] { comm.allreduce(input.buffer()); });
    meet.arrive_and_wait();
  });
}

TEST_P(NcclFailure, ADeviceThatStallsAtAnyTransferNeverSucceedsWithAWrongSum) {
  count = std::min<std::size_t>(count, 1200);
  long groups = 1;
  for (int stall = 0; stall < groups; ++stall) {
    std::barrier meet(2);
    world(2).run_unconnected([&](int rank, const detail::Parts& parts) {
      // Only rank 0 gives up, so rank 1 must find out from what it receives.
      const Communicator comm = detail::assemble(parts, world(2, rank == 0 ? 0.5 : 60).options());
      Elements data = elements_of(DType::fp32, gaussian(count, 0));
      const long before = sim::counts().groups;
      auto gate = comm.rank() == 1 ? sim::hold_group(stall) : nullptr;
      const Result result = comm.allreduce(data.buffer());

      if (comm.rank() == 1) meet.arrive_and_wait();
      gate.reset();
      EXPECT_THAT(failure_of([&] { result.wait(); }), HasSubstr("on the device"))
          << "stalled at group " << stall;
      if (comm.rank() != 0) return;
      groups = sim::counts().groups - before;
      meet.arrive_and_wait();
    });
  }
}

TEST_P(DeviceFailure, ARankThatAbortsPassesNoOldBytesOn) {
  std::barrier meet(3);
  world(3).run_unconnected([&](int rank, const detail::Parts& parts) {
    // Rank 0 gives up on rank 2, whose part it was to forward to rank 1.
    const Communicator comm = detail::assemble(parts, world(3, rank == 0 ? 0.5 : 2).options());
    Elements data = repeated(count, 1);
    auto gate = rank == 2 ? sim::hold(nullptr) : nullptr;
    const Result result = comm.allreduce(data.buffer());
    if (rank != 2) {
      EXPECT_THAT(failure_of([&] { result.wait(); }), HasSubstr("on the device"));
    }
    meet.arrive_and_wait();
    gate.reset();
  });
}

TEST_P(DeviceFailure, TheDeadlineCoversAGraphsReplay) {
  std::barrier meet(3);
  world(3).run([&](const Communicator& comm) {
    const SideStream stream;
    Elements data = repeated(count, 1);
    Status status(comm.device());
    const Graph graph(
        stream, [&] { comm.allreduce(data.buffer(), {.stream = stream, .status = &status}); });
    graph.launch(stream);
    EXPECT_FALSE(status.found_inf());
    if (comm.rank() != 2) {
      graph.launch(stream);
      EXPECT_THAT(failure_of([&] { (void)status.found_inf(); }), HasSubstr("on the device"));
      EXPECT_THAT(failure_of([&] { comm.barrier(); }),
                  HasSubstr("the communicator failed earlier"));
    }
    meet.arrive_and_wait();
  });
}

TEST_P(DeviceFailure, TimeBehindTheCallersOwnWorkDoesNotCount) {
  world(2, 0.5).run([&](const Communicator& comm) {
    const SideStream stream;
    Elements data = repeated(count, 1);
    auto gate = sim::hold(stream.get());
    const Result result = comm.allreduce(data.buffer(), {.stream = stream});
    const std::jthread later([&] {
      std::this_thread::sleep_for(1s);
      gate.reset();
    });
    EXPECT_FALSE(result.found_inf());
    EXPECT_THAT(data.values(), Each(2));
  });
}

TEST_P(NcclFailure, AnAsynchronousErrorOfNcclNeedsNoDeadline) {
  std::barrier meet(2);
  world(2, 1000).run([&](const Communicator& comm) {
    Elements data = repeated(count, 1);
    const Result result = comm.allreduce(data.buffer());
    meet.arrive_and_wait();
    sim::break_network(ncclRemoteError);
    meet.arrive_and_wait();
    EXPECT_THAT(error_of(ErrorCode::transport, [&] { result.wait(); }),
                HasSubstr("simulated NCCL error 6 (the network is down)"));
    EXPECT_THAT(data.values(), Each(1));
  });
}

TEST_P(NcclFailure, AnErrorFromAnyCallFailsEveryRank) {
  struct Fault {
    const char* function;
    int returned;
    int skip;
    ErrorCode code;
  };
  for (const Fault& fault :
       {Fault{"ncclSend", ncclSystemError, 0, ErrorCode::transport},
        Fault{"ncclRecv", ncclInternalError, 1, ErrorCode::transport},
        Fault{"ncclGroupEnd", ncclUnhandledCudaError, 1, ErrorCode::transport},
        Fault{"cudaLaunchKernelEx", cudaErrorLaunchFailure, 4, ErrorCode::device}}) {
    std::barrier meet(4);
    world(4, 0.5).run([&](const Communicator& comm) {
      Elements data = repeated(count, 1);
      const auto call = [&] { comm.allreduce(data.buffer()).wait(); };
      if (comm.rank() == 1) {
        sim::fail_call(fault.function, fault.returned, fault.skip);
        EXPECT_THAT(error_of(fault.code, call),
                    HasSubstr(std::string("allreduce #1: ") + fault.function));
      } else if (failure_of(call) == "nothing was thrown") {
        EXPECT_THAT(data.values(), Each(4)) << "a call that succeeds is right";
      }
      EXPECT_NE(failure_of(call), "nothing was thrown");
      meet.arrive_and_wait();
    });
  }
}

TEST(DeviceStep, ThatFailsInItsGatherIsNeverSaved) {
  const TemporaryFolder folder;
  std::barrier meet(2);
  World{2, kDirect, {}, 0.5}.run([&](const Communicator& comm) {
    Net net({1000});
    ShardedAdamW adam(comm, net.parameters());
    adam.finish();
    auto gate = comm.rank() == 1 ? sim::hold(nullptr) : nullptr;
    EXPECT_TRUE(adam.apply());
    const auto save = [&] { save_checkpoint(folder.path(), adam); };
    if (comm.rank() == 0) {
      EXPECT_THAT(error_of(ErrorCode::timeout, save), HasSubstr("on the device, in allgather"));
    }
    meet.arrive_and_wait();
    gate.reset();
    if (comm.rank() == 1) error_of(ErrorCode::transport, save);
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  });
}

}  // namespace
}  // namespace mpx::test
