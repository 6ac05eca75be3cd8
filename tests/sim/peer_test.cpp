// When a communicator takes the peer kernels, and what they cost.
#include <barrier>

#include "device/streams.hpp"
#include "oracle/device_memory.hpp"
#include "sim/costs.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

class PeerChoice : public testing::Test {
 protected:
  ~PeerChoice() override {
    sim::set_hardware({});
    unsetenv("MPX_LOG");
  }

  // The log of a world whose calls are right and go over NCCL.
  static std::string log_of_fallback(int ranks) {
    setenv("MPX_LOG", "info", 1);
    testing::internal::CaptureStderr();
    World{ranks, kShm, {}, /*timeout=*/3}.run([](const Communicator& comm) {
      EXPECT_GT(cost_of([&] { expect_usable(comm); }).groups, 0);
    });
    return testing::internal::GetCapturedStderr();
  }
};

TEST_F(PeerChoice, OneHostNeedsNoNccl) {
  sim::set_hardware({.nccl_version = 1});
  for (const int ranks : {1, 4}) {
    World{ranks, kShm, tiny_chunks()}.run([&](const Communicator& comm) {
      expect_usable(comm);
      expect_right(comm, {.ranks = ranks,
                          .buffers = {{.count = 5000}},
                          .wire = Wire::fp8,
                          .memory = Memory::device});
    });
  }
}

TEST_F(PeerChoice, AnyDoubtMeansNcclAndTheLogSaysWhy) {
  EXPECT_THAT(log_of_fallback(9), HasSubstr("do not go by peer kernels: node0 has 9 ranks"));
  sim::set_hardware({.peer_access = sim::PeerAccess::refused});
  EXPECT_THAT(log_of_fallback(3), HasSubstr("peer kernels: ranks 0-2: cudaDeviceEnablePeerAccess"));
  sim::set_hardware({.peer_access = sim::PeerAccess::loses_data});
  EXPECT_THAT(log_of_fallback(3),
              HasSubstr("the self-test failed: ranks 0-2: a one-shot allreduce gave wrong bits"));
  sim::set_hardware({.peer_access = sim::PeerAccess::loses_signals});
  EXPECT_THAT(log_of_fallback(3), HasSubstr("a peer's signal did not come"));
}

TEST_F(PeerChoice, OneRanksDoubtIsThatOfAll) {
  const World world{3, kShm, {}, /*timeout=*/3};
  world.run_unconnected([&](int rank, const detail::Parts& parts) {
    if (rank == 1) sim::fail_call("cudaLaunchKernelEx", cudaErrorLaunchOutOfResources, 2);
    const Communicator comm = detail::assemble(parts, world.options());
    EXPECT_GT(cost_of([&] { expect_usable(comm); }).groups, 0);
  });
}

TEST_F(PeerChoice, ForcingThemMakesADoubtAnError) {
  sim::set_hardware({.peer_access = sim::PeerAccess::loses_data});
  const World world{2, kPeer};
  world.run_unconnected([&](int /*rank*/, const detail::Parts& parts) {
    EXPECT_THAT(error_of(ErrorCode::device, [&] { detail::assemble(parts, world.options()); }),
                HasSubstr("algorithm peer is forced, but the self-test failed"));
  });
}

TEST_F(PeerChoice, BetweenHostsNcclCarriesNothingWithinOne) {
  World{8, {"", Algorithm::automatic, hosts_of<4>}}.run([](const Communicator& comm) {
    for (const std::size_t count : {8, 100'000}) {
      Elements data = repeated(count, 1);
      const sim::Counts cost = cost_of([&] { comm.allreduce(data.buffer()).wait(); });
      EXPECT_EQ(cost.nccl_peers, std::uint64_t{1} << (comm.rank() + 4) % 8);
      EXPECT_THAT(data.values(), testing::Each(8));
    }
  });
}

// On 8 ranks of one host, whose GPUs have as many multiprocessors as an H100.
class PeerCost : public PeerChoice {
 protected:
  PeerCost() { sim::set_hardware({.multiprocessors = 132}); }

  static void expect_launches(long launches, const std::function<void()>& call) {
    const sim::Counts cost = cost_of(call);
    EXPECT_EQ(cost.launches, launches);
    EXPECT_EQ(cost.groups, 0);
    EXPECT_EQ(cost.allocations, 0);
    EXPECT_EQ(cost.waits, 0);
  }
};

TEST_F(PeerCost, ABufferIsOneLaunchAndAListOf150IsTwo) {
  World{8}.run([](const Communicator& comm) {
    const WithoutKernels only_counted;
    constexpr std::size_t kMost = std::size_t{256} << 20;
    const auto memory = oracle::allocate_on_device(kMost + kMost / 8);
    Status status(comm.device());
    for (const DType dtype : {DType::bf16, DType::fp16, DType::e4m3fn, DType::e5m2}) {
      for (const std::size_t bytes :
           {std::size_t{9600}, std::size_t{256} << 10, kMost / 100, kMost}) {
        for (const std::size_t tensors : {1, 150}) {
          const std::size_t count = bytes / size_of(dtype) / tensors / 8 * 8;
          const std::size_t each = count * size_of(dtype);
          std::vector<Buffer> wholes;
          std::vector<Buffer> slices;
          for (std::size_t i = 0; i < tensors; ++i) {
            wholes.emplace_back(memory.get() + i * each, count, dtype, Memory::device);
            slices.emplace_back(memory.get() + kMost + i * each / 8, count / 8, dtype,
                                Memory::device);
          }
          const long launches = tensors == 1 ? 1 : 2;
          expect_launches(launches, [&] { comm.allreduce(wholes, {.status = &status}); });
          expect_launches(launches, [&] { comm.reduce_scatter(wholes, slices); });
          expect_launches(launches, [&] { comm.allgather(slices, wholes); });
          expect_launches(launches, [&] { comm.broadcast(wholes, 5); });
        }
      }
    }
    expect_launches(1, [&] { comm.barrier(); });
  });
}

TEST_F(PeerCost, ATwoShotWritesSevenQuartersOfTheBuffer) {
  sim::set_hardware({});
  World{8}.run([](const Communicator& comm) {
    for (const std::size_t bytes : {(256 << 10) + 2, 260 << 10, 333'334, 3'000'002}) {
      Elements data(DType::bf16, bytes / 2);
      const sim::Counts cost = cost_of([&] { comm.allreduce(data.buffer()).wait(); });
      const double times = static_cast<double>(cost.bytes_to_peers) / static_cast<double>(bytes);
      EXPECT_LE(times, 1.76) << bytes;
      EXPECT_GE(times, 1.70) << bytes;
    }
  });
}

TEST_F(PeerCost, ACommunicatorTakesAtMost160MiB) {
  for (const World& world : {World{8}, World{2}, World{8, kDirect},
                             World{16, {"", Algorithm::automatic, hosts_of<8>}}}) {
    world.run_unconnected([&](int /*rank*/, const detail::Parts& parts) {
      EXPECT_LE(cost_of([&] { detail::assemble(parts, world.options()); }).bytes_allocated,
                160 << 20);
    });
  }
}

TEST_F(PeerCost, ARegionIsFreedOnceItsPeersHaveLetGo) {
  const auto held_after_a_world = [] {
    World{3}.run([](const Communicator& /*comm*/) {});
    return sim::counts().bytes_held;
  };
  cudaSetDevice(0);
  for (int world = 0; world < 8; ++world) EXPECT_LE(held_after_a_world(), 160 << 20);
}

TEST(PeerFailure, AKernelThatWasQueuedBehindItSendsNothing) {
  std::barrier meet(2);
  World{2, kPeer, {}, 60, /*check_arguments=*/false}.run([&](const Communicator& comm) {
    const SideStream stream;
    Elements unequal = repeated(8 + comm.rank(), 1);
    Elements later = repeated(20'000, 1);
    const long before = sim::counts().bytes_to_peers;
    std::shared_ptr<void> gate = sim::hold(stream.get());
    comm.allreduce(unequal.buffer(), {.stream = stream});
    const Result result = comm.allreduce(later.buffer(), {.stream = stream});
    meet.arrive_and_wait();
    gate.reset();
    error_of(ErrorCode::mismatch, [&] { result.wait(); });
    meet.arrive_and_wait();
    EXPECT_THAT(later.values(), testing::Each(1));
    EXPECT_LT(sim::counts().bytes_to_peers - before, 2000);
  });
}

}  // namespace
}  // namespace mpx::test
